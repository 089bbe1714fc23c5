// Snippets that point SDKs and coding agents at the server.

import { useState } from "preact/hooks";
import { state } from "../model/state.js";
import { NotRunning } from "./control.jsx";
import { Code } from "./markdown.jsx";
import { Button, Copy } from "./parts.jsx";

/** As one word of a shell. @param {string} text */
const word = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`);

/** @param {string} url @param {string} model @param {string} secret
 * @returns {Record<string, { language: string, note: string, code: string }>} */
function snippets(url, model, secret) {
  const [id, key] = [model, secret || "unused"].map((text) => JSON.stringify(text));
  const hello = `[{"role": "user", "content": "Hello"}]`;
  const launch = (/** @type {string} */ agent) => ({
    language: "bash",
    note: "Run this in your project's folder. It uses the running server, and changes none of the agent's settings.",
    code: `${secret && `MACH_API_KEY=${word(secret)} `}${word(state.program)} launch ${agent} --port ${new URL(url).port}`,
  });
  return {
    curl: {
      language: "bash",
      note: "The server also has /v1/responses, /v1/completions and Anthropic's /v1/messages.",
      code: `curl ${url}/v1/chat/completions \\
${secret && `  -H ${word(`Authorization: Bearer ${secret}`)} \\\n`}  -d '{"messages": ${hello}}'`,
    },
    "OpenAI for Python": {
      language: "python",
      note: "First: pip install openai",
      code: `from openai import OpenAI

client = OpenAI(base_url="${url}/v1", api_key=${key})
reply = client.chat.completions.create(
    model=${id},
    messages=${hello},
)
print(reply.choices[0].message.content)`,
    },
    "OpenAI for JavaScript": {
      language: "javascript",
      note: "First: npm install openai",
      code: `import OpenAI from "openai";

const client = new OpenAI({ baseURL: "${url}/v1", apiKey: ${key} });
const reply = await client.chat.completions.create({
  model: ${id},
  messages: [{ role: "user", content: "Hello" }],
});
console.log(reply.choices[0].message.content);`,
    },
    "Anthropic for Python": {
      language: "python",
      note: "First: pip install anthropic",
      code: `from anthropic import Anthropic

client = Anthropic(base_url="${url}", api_key=${key})
reply = client.messages.create(
    model=${id},
    max_tokens=1024,
    messages=${hello},
)
print(*(block.text for block in reply.content if block.type == "text"))`,
    },
    "Claude Code": launch("claude"),
    Codex: launch("codex"),
    opencode: launch("opencode"),
  };
}

/** @param {{ model: string }} props */
function Snippets({ model }) {
  const { url, key } = state.server;
  const [client, setClient] = useState("OpenAI for Python");
  const all = snippets(url, model, key);
  const facts = { "OpenAI address": `${url}/v1`, "Anthropic address": url, Model: model, "API key": key };
  return (
    <>
      <dl class="card facts">
        {Object.entries(facts).map(([name, value]) => (
          <div class="row">
            <dt class="muted">{name}</dt>
            <dd class="spacer">{value ? <code>{value}</code> : "Any will do"}</dd>
            {value && <Copy text={value} label={`Copy the ${name}`} />}
          </div>
        ))}
      </dl>
      <h2>SDKs and agents</h2>
      <div class="row tabs" role="group" aria-label="Client">
        {Object.keys(all).map((name) => (
          <Button kind="toggle" aria-pressed={name === client} onClick={() => setClient(name)}>
            {name}
          </Button>
        ))}
      </div>
      <Code {...all[client]} />
      <p class="muted hint">{all[client].note}</p>
    </>
  );
}

export const ConnectView = () => (
  <div class="page">
    <header class="row">
      <h1>Connect</h1>
    </header>
    {state.capabilities ? (
      <Snippets model={state.capabilities.model} />
    ) : (
      <div class="card">
        <NotRunning purpose="get its address, and snippets for SDKs and coding agents" />
      </div>
    )}
  </div>
);
