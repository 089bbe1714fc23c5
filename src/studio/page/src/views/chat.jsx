// The list of conversations, and the open one.

/** @import { ChatSummary, Message } from "../model/types" */
import { useState } from "preact/hooks";
import { changeChat, newChat, openChat, removeChat, retry, send } from "../model/chats.js";
import { count, modelName, sentence } from "../model/format.js";
import { state, update } from "../model/state.js";
import { Composer } from "./composer.jsx";
import { NotRunning } from "./control.jsx";
import { Markdown } from "./markdown.jsx";
import { Button, Copy, Dialog, Empty, Icon, useFollow } from "./parts.jsx";

const OPENERS = [
  "Write a Python function that checks whether a number is prime",
  "Explain how a hash table works",
  "Draft a short note that declines a meeting",
];

/** @type {Record<string, string>} */
const ENDINGS = { stopped: "Stopped", length: "Cut off: the context is full" };

/** @param {ChatSummary} chat */
function ListedChat({ id, title, error }) {
  const name = title || (error ? "Unreadable chat" : "Untitled");
  const question = { title: "Delete this chat?", text: `“${name}” cannot be brought back.`, verb: "Delete" };
  return (
    <li>
      <button aria-current={id === state.chat.id} title={error || name} onClick={() => openChat(id)}>
        {name}
      </button>
      <Button
        icon="trash"
        label={`Delete ${name}`}
        onClick={() => update({ question: { ...question, act: () => removeChat(id) } })}
      />
    </li>
  );
}

/** @param {{ message: Message }} props */
const Asked = ({ message }) => (
  <article class="asked" aria-label="You">
    {message.images && (
      <div class="images">
        {message.images.map((url) => (
          <img src={url} alt="Your image" />
        ))}
      </div>
    )}
    {message.content && (
      <p class="verbatim" dir="auto">
        {message.content}
      </p>
    )}
  </article>
);

/** @param {{ message: Message, last: boolean }} props */
function Reply({ message, last }) {
  const { content, reasoning, model, tokens, rate, finish, error, refused } = message;
  const live = last && state.replies.has(state.chat);
  const thinking = live && !content;
  const facts = [
    model && modelName(model),
    tokens && `${count(tokens)} tokens`,
    rate && `${count(rate)} tokens/s`,
    finish ? ENDINGS[finish] : !error && "Interrupted",
    refused && "Later turns leave this message out",
  ];
  return (
    <article class="reply" aria-label="The model" aria-busy={live}>
      {reasoning && (
        <details>
          <summary class={thinking ? "pulse" : ""}>{thinking ? "Thinking…" : "Reasoning"}</summary>
          <p class="verbatim">{reasoning}</p>
        </details>
      )}
      {thinking && !reasoning && <p class="muted pulse">Reading…</p>}
      <Markdown text={content} />
      {error && (
        <p class="problem" role="alert">
          <Icon name="alert" /> {sentence(error)}
        </p>
      )}
      {!live && (
        <footer class="row">
          <Copy text={content} label="Copy the reply" />
          {last && (
            <Button
              icon="retry"
              label="Retry"
              disabled={!state.capabilities}
              onClick={() => retry(state.chat)}
            />
          )}
          <span>{facts.filter(Boolean).join(" · ")}</span>
        </footer>
      )}
    </article>
  );
}

/** @param {{ onClose: () => void }} props */
function ChatSettings({ onClose }) {
  const { chat } = state;
  const [title, setTitle] = useState(chat.title);
  const [system, setSystem] = useState(chat.system ?? "");
  const [temperature, setTemperature] = useState(`${chat.temperature ?? ""}`);
  function save() {
    changeChat(chat, { title, system, temperature: temperature ? Number(temperature) : undefined });
    onClose();
  }
  return (
    <Dialog title="Chat settings" onClose={onClose} onSubmit={save}>
      <label class="field">
        Title
        <input value={title} maxLength={200} onInput={(event) => setTitle(event.currentTarget.value)} />
      </label>
      <label class="field">
        System prompt
        <textarea rows={5} value={system} onInput={(event) => setSystem(event.currentTarget.value)} />
      </label>
      <label class="field">
        Temperature
        <input
          type="number"
          min={0}
          max={2}
          step="any"
          placeholder="The model's own"
          value={temperature}
          onInput={(event) => setTemperature(event.currentTarget.value)}
        />
      </label>
      <footer class="row">
        <Button onClick={onClose}>Cancel</Button>
        <Button type="submit" kind="primary">
          Save
        </Button>
      </footer>
    </Dialog>
  );
}

function Welcome() {
  if (!state.capabilities) return <NotRunning purpose="chat" />;
  return (
    <Empty icon="chat" title="What would you like to ask?">
      <p>{modelName(state.server.model)} runs on this machine. Nothing that you write leaves it.</p>
      <div class="openers">
        {OPENERS.map((text) => (
          <Button onClick={() => send(state.chat, text, [])}>{text}</Button>
        ))}
      </div>
    </Empty>
  );
}

export function ChatView() {
  const { chat, chats } = state;
  const { messages } = chat;
  const [tuning, setTuning] = useState(false);
  const transcript = useFollow(`${chat.id} ${messages.length}`);
  return (
    <div class="chat">
      <aside aria-label="Chats">
        <Button icon="plus" onClick={newChat}>
          New chat
        </Button>
        <ul>
          {chats.map((each) => (
            <ListedChat key={each.id} {...each} />
          ))}
        </ul>
        {!chats.length && <p class="muted">Your chats are saved here.</p>}
      </aside>
      <section>
        <header class="row">
          <h1>{chat.title || "New chat"}</h1>
          <Button icon="sliders" label="Chat settings" onClick={() => setTuning(true)} />
        </header>
        <div class="transcript" ref={transcript} tabIndex={0} role="log" aria-label="Conversation">
          {!messages.length && <Welcome />}
          {messages.map((message, index) =>
            message.role === "user" ? (
              <Asked key={index} message={message} />
            ) : (
              <Reply key={`${chat.id} ${index}`} message={message} last={index === messages.length - 1} />
            ),
          )}
        </div>
        <Composer />
      </section>
      {tuning && <ChatSettings onClose={() => setTuning(false)} />}
    </div>
  );
}
