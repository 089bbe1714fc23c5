// Conversations: keeping them, and streaming the model's replies into them.

/** @import { Chat, ChatSummary, Message } from "./types" */
import { call, Refusal, toJson } from "./api.js";
import { emptyChat, messageOf, state, update } from "./state.js";
import { askServer, report } from "./watch.js";

const SAVE_MS = 5000; // during a reply, so that closing the window loses little of it

/** @param {ChatSummary[]} chats */
const showChats = (chats) => update({ chats: chats.toSorted((a, b) => b.updated - a.updated) });

export const listChats = async () => showChats(await call("chats"));

export const newChat = () => update({ chat: emptyChat() });

/** @param {string} id */
export async function openChat(id) {
  const live = [...state.replies.keys()].find((each) => each.id === id);
  await saving;
  update({ chat: live ?? { messages: [], ...(await call("chats/read", { id })), id } });
}

/** @type {WeakSet<Chat>} */
const deleted = new WeakSet();

/** @param {string} id */
export async function removeChat(id) {
  for (const chat of [state.chat, ...state.replies.keys()].filter((each) => each.id === id)) {
    deleted.add(chat);
    stopReply(chat);
  }
  await saving;
  await call("chats/remove", { id });
  showChats(state.chats.filter((each) => each.id !== id));
  if (state.chat.id === id) newChat();
}

/** If another window has changed the chat, both are kept. @param {Chat} chat */
async function write(chat) {
  if (deleted.has(chat)) return;
  try {
    await call("chats/write", { ...chat, revision: chat.revision + 1 });
  } catch (error) {
    if (!(error instanceof Refusal && error.status === 409)) throw error;
    Object.assign(chat, { id: crypto.randomUUID(), revision: 0, title: `${chat.title} (copy)` });
    update({ notice: "another window had changed this chat, so yours was saved as a copy" });
    return write(chat);
  }
  chat.revision++;
  const { id, title, updated } = chat;
  showChats([{ id, title, updated }, ...state.chats.filter((each) => each.id !== id)]);
}

/** @type {Promise<void>} */
let saving = Promise.resolve();

/** @param {Chat} chat @param {Partial<Chat>} changes */
export function changeChat(chat, changes = {}) {
  Object.assign(chat, changes, { updated: Date.now() });
  update();
  if (!chat.messages.length) return;
  saving = saving.then(() => write(chat)).catch((e) => report(`the chat was not saved: ${messageOf(e)}`));
}

/** @param {Message} message */
function forServer({ role, content, images, reasoning }) {
  if (!images?.length) return { role, content, reasoning_content: reasoning };
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...parts, { type: "text", text: content }] };
}

/** A message that was refused, as for its length, would have every later one refused too. @param {Chat} chat */
function requestFor({ messages, system, temperature, thinking }) {
  const said = messages
    .filter((each, index) => (each.role === "user" ? !messages[index + 1]?.refused : each.content))
    .map(forServer);
  return {
    messages: system ? [{ role: "system", content: system }, ...said] : said,
    temperature,
    reasoning_effort: thinking === false ? "none" : undefined,
    stream: true,
    stream_options: { include_usage: true },
  };
}

/** The data of each server-sent event. @param {ReadableStream<Uint8Array>} body */
async function* events(body) {
  const reader = body.getReader();
  const decoder = new TextDecoder();
  for (let rest = "", part; !(part = await reader.read()).done;) {
    const lines = (rest + decoder.decode(part.value, { stream: true })).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
  }
}

/** @param {string} body @param {Message} reply @param {AbortSignal} signal */
async function stream(body, reply, signal) {
  const response = await askServer("/v1/chat/completions", { method: "POST", body, signal });
  if ([400, 413].includes(response.status)) reply.refused = true;
  if (!response.ok || !response.body) throw new Error((await response.json()).error.message);
  let began = 0;
  for await (const { error, choices, usage } of events(response.body)) {
    if (error) throw new Error(error.message);
    const { delta, finish_reason: finish } = choices[0] ?? {};
    if (delta?.content || delta?.reasoning_content) began ||= performance.now();
    if (delta?.reasoning_content) reply.reasoning = (reply.reasoning ?? "") + delta.reasoning_content;
    reply.content += delta?.content ?? "";
    reply.finish ??= finish ?? undefined;
    if (usage) reply.tokens = usage.completion_tokens;
    if (began && reply.tokens) reply.rate = ((reply.tokens - 1) * 1000) / (performance.now() - began);
    update();
  }
  if (!reply.finish) throw new TypeError();
}

/** @param {Chat} chat */
async function answer(chat) {
  const body = toJson(requestFor(chat));
  const controller = new AbortController();
  /** @type {Message} */
  const reply = { role: "assistant", content: "", model: state.capabilities?.model };
  state.replies.set(chat, controller);
  changeChat(chat, { messages: [...chat.messages, reply] });
  const saver = setInterval(() => changeChat(chat), SAVE_MS);
  try {
    await stream(body, reply, controller.signal);
  } catch (error) {
    if (controller.signal.aborted) reply.finish = "stopped";
    else
      reply.error = error instanceof TypeError ? "the connection to the server was lost" : messageOf(error);
  }
  clearInterval(saver);
  state.replies.delete(chat);
  changeChat(chat);
}

/** @param {Chat} chat @param {string} content @param {string[]} images */
export function send(chat, content, images) {
  chat.title ||=
    content
      .trim()
      .split("\n")[0]
      .replace(/^(.{100}).+/su, "$1…") || "An image";
  chat.messages.push({ role: "user", content, images: images.length ? images : undefined });
  return answer(chat);
}

/** Replaces the last reply. @param {Chat} chat */
export function retry(chat) {
  chat.messages.pop();
  return answer(chat);
}

/** @param {Chat} chat */
export const stopReply = (chat) => state.replies.get(chat)?.abort();
