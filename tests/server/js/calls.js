// node calls.js ORIGIN LIMIT: asks for tool calls in each dialect, streamed and whole, and prints what came.
// LIMIT is the max_tokens of Messages.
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
const message = { model, messages, thinking, max_tokens: Number(argv[3]), tools: [{ name, input_schema: parameters }] };

// The SDK keeps only the last delta of a field that it does not know. This is what docs/api.md advises.
async function streamChat() {
  let reasoning = "";
  const stream = openai.chat.completions.stream(chat);
  stream.on("chunk", ({ choices }) => (reasoning += choices[0]?.delta.reasoning_content ?? ""));
  const completion = await stream.finalChatCompletion();
  completion.choices[0].message.reasoning_content = reasoning;
  return completion;
}

const seen = {
  chat: [await openai.chat.completions.create(chat), await streamChat()],
  responses: [await openai.responses.create(response), await openai.responses.stream(response).finalResponse()],
  messages: [await anthropic.messages.create(message), await anthropic.messages.stream(message).finalMessage()],
};
stdout.write(JSON.stringify(seen));
