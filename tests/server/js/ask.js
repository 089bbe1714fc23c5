// node ask.js BASE_URL QUESTION: asks through the official client, streamed and whole, and prints what came.
import { argv, stdout } from "node:process";
import OpenAI from "openai";

const [baseURL, question] = argv.slice(2);
const client = new OpenAI({ baseURL, apiKey: "unused", maxRetries: 0 });

const [model] = (await client.models.list()).data;
const request = {
  model: model.id,
  messages: [{ role: "user", content: question }],
  temperature: 0,
  max_tokens: 64,
};

const deltas = [];
const stream = client.chat.completions.stream({ ...request, stream_options: { include_usage: true } });
stream.on("content", (delta) => deltas.push(delta));
const streamed = await stream.finalChatCompletion();
const whole = await client.chat.completions.create(request);
const refusal = await client.chat.completions
  .create({ ...request, top_p: 2 })
  .catch(({ status, param }) => ({ status, param }));

stdout.write(JSON.stringify({ deltas, streamed, whole, refusal }));
