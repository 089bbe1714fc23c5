// Where the user writes a message, and adds images to it.

import { useEffect, useRef, useState } from "preact/hooks";
import { changeChat, send, stopReply } from "../model/chats.js";
import { state } from "../model/state.js";
import { Button } from "./parts.jsx";

const LONGEST_SIDE = 1536;

/** A data URL of the image, upright and no larger than a model has use for. @param {File} file */
async function readImage(file) {
  const image = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is no image that this browser can read`);
  });
  const scale = Math.min(1, LONGEST_SIDE / Math.max(image.width, image.height));
  const canvas = document.createElement("canvas");
  canvas.width = Math.ceil(image.width * scale);
  canvas.height = Math.ceil(image.height * scale);
  canvas.getContext("2d")?.drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL(file.type === "image/jpeg" ? "image/jpeg" : "image/png", 0.92);
}

// Outside the component, so that a look at another view loses nothing.
const unsent = { text: "", images: /** @type {string[]} */ ([]) };

export function Composer() {
  const { chat, capabilities } = state;
  const [{ text, images }, show] = useState({ ...unsent });
  const field = useRef(/** @type {HTMLTextAreaElement | null} */ (null));
  const picker = useRef(/** @type {HTMLInputElement | null} */ (null));
  useEffect(() => field.current?.focus(), [chat]);

  const serving = capabilities?.serving;
  const replying = state.replies.has(chat);
  const ready = serving?.chat && !replying && (text.trim() || images.length);
  const edit = (/** @type {Partial<typeof unsent>} */ changes) => show({ ...Object.assign(unsent, changes) });

  function submit() {
    if (!ready) return;
    send(chat, text, images);
    edit({ text: "", images: [] });
    field.current?.focus();
  }

  /** @param {Event} event @param {FileList | null | undefined} files */
  async function attach(event, files) {
    if (!files?.length) return;
    event.preventDefault();
    if (!serving?.vision) throw new Error("the running model cannot see images");
    const added = await Promise.all([...files].map(readImage));
    edit({ images: [...unsent.images, ...added] });
    if (picker.current) picker.current.value = "";
  }

  // Anywhere in the window: the focus may be on a button, and a browser leaves the page for a dropped file.
  useEffect(() => {
    const ending = new AbortController();
    const options = { signal: ending.signal };
    const stops = (/** @type {KeyboardEvent} */ event) =>
      event.key === "Escape" && !event.isComposing && !document.querySelector("dialog");
    addEventListener("keydown", (event) => stops(event) && stopReply(state.chat), options);
    addEventListener("dragover", (event) => event.preventDefault(), options);
    addEventListener("drop", (event) => attach(event, event.dataTransfer?.files), options);
    return () => ending.abort();
  }, [serving]);

  let placeholder = "Start a model to chat";
  if (serving) placeholder = serving.chat ? "Write a message" : "This model has no chat template";
  return (
    <div class="composer">
      {images.length > 0 && (
        <div class="images">
          {images.map((url, index) => (
            <span>
              <img src={url} alt={`Attached image ${index + 1}`} />
              <Button
                icon="close"
                label="Remove the image"
                onClick={() => edit({ images: images.toSpliced(index, 1) })}
              />
            </span>
          ))}
        </div>
      )}
      <textarea
        ref={field}
        rows={2}
        dir="auto"
        aria-label="Message"
        placeholder={placeholder}
        value={text}
        onInput={(event) => edit({ text: event.currentTarget.value })}
        onPaste={(event) => event.clipboardData?.getData("text") || attach(event, event.clipboardData?.files)}
        onKeyDown={(event) => {
          if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
          event.preventDefault();
          submit();
        }}
      />
      <div class="row">
        <input
          ref={picker}
          type="file"
          accept="image/*"
          multiple
          hidden
          onChange={(event) => attach(event, event.currentTarget.files)}
        />
        <Button
          icon="image"
          label={serving?.vision ? "Attach images" : "Images need a model that can see"}
          disabled={!serving?.vision}
          onClick={() => picker.current?.click()}
        />
        {serving?.reasoning && (
          <Button
            icon="idea"
            kind="toggle"
            aria-pressed={chat.thinking !== false}
            onClick={() => changeChat(chat, { thinking: chat.thinking === false })}
          >
            Think
          </Button>
        )}
        <span class="spacer" />
        {replying ? (
          <Button icon="stop" kind="primary round" label="Stop the reply" onClick={() => stopReply(chat)} />
        ) : (
          <Button icon="send" kind="primary round" label="Send" disabled={!ready} onClick={submit} />
        )}
      </div>
    </div>
  );
}
