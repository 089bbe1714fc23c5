// node calls.js ORIGIN: asks for tool calls in each dialect, streamed and whole, and prints what came.
import { argv, stdout } from "node:process";
import Anthropic from "@anthropic-ai/sdk";
import OpenAI from "openai";

const options = { apiKey: "unused", maxRetries: 0 };
const openai = new OpenAI({ ...options, baseURL: `${argv[2]}/v1` });
const anthropic = new Anthropic({ ...options, baseURL: argv[2] });

const model = "any";
const messages = [{ role: "user", content: "Hello" }];
const name = "read";
const parameters = { type: "object", properties: { path: { type: "string" } } };

const chat = { model, messages, tools: [{ type: "function", function: { name, parameters } }] };
const response = { model, input: messages, tools: [{ type: "function", name, parameters }] };
const thinking = { type: "adaptive" };
const message = { model, messages, thinking, max_tokens: 999, tools: [{ name, input_schema: parameters }] };

const seen = {
  chat: [
    await openai.chat.completions.create(chat),
    await openai.chat.completions.stream(chat).finalChatCompletion(),
  ],
  responses: [await openai.responses.create(response), await openai.responses.stream(response).finalResponse()],
  messages: [await anthropic.messages.create(message), await anthropic.messages.stream(message).finalMessage()],
};
stdout.write(JSON.stringify(seen));
