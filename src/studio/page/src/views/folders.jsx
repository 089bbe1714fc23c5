// The dialog that picks a model's folder.

import { useEffect, useState } from "preact/hooks";
import { call } from "../model/api.js";
import { sentence } from "../model/format.js";
import { addFolder } from "../model/library.js";
import { messageOf } from "../model/state.js";
import { Button, Dialog, Icon } from "./parts.jsx";

/** @typedef {{ path: string, model: boolean, folders: { name: string, model: boolean }[] }} Listing */

/** @param {{ onClose: () => void }} props */
export function FolderDialog({ onClose }) {
  const [typed, setTyped] = useState("");
  const [listing, setListing] = useState(/** @type {Listing} */ ({ path: "", model: false, folders: [] }));
  const [problem, setProblem] = useState("");
  const fail = (/** @type {unknown} */ error) => setProblem(sentence(messageOf(error)));

  /** @param {string} path @returns {Promise<Listing>} */
  async function open(path) {
    const found = await call("folders", { path });
    setListing(found);
    setTyped(found.path);
    setProblem("");
    return found;
  }
  useEffect(() => void open("~").catch(fail), []);

  // File managers put quotes around a path that they copy.
  async function add() {
    const found = await open(typed.trim().replace(/^(["'])(.*)\1$/, "$2"));
    if (found.model || found.path === listing.path) await addFolder(found.path).then(onClose);
  }

  const folders = listing.folders.toSorted((a, b) => a.name.localeCompare(b.name));
  return (
    <Dialog title="Add a model's folder" onClose={onClose} onSubmit={() => add().catch(fail)}>
      <div class="row">
        <Button icon="back" label="The folder above" onClick={() => open(`${listing.path}/..`).catch(fail)} />
        <input
          class="spacer"
          aria-label="Path"
          autofocus
          required
          spellcheck={false}
          value={typed}
          onInput={(event) => setTyped(event.currentTarget.value)}
        />
      </div>
      <ul class="folders">
        {folders.map(({ name, model }) => (
          <li>
            <button type="button" class="row" onClick={() => open(`${listing.path}/${name}`).catch(fail)}>
              <Icon name={model ? "cube" : "folder"} />
              <span class="spacer">{name}</span>
              {model && <span class="badge good">Model</span>}
            </button>
          </li>
        ))}
        {!folders.length && <li class="muted">No folders inside.</li>}
      </ul>
      <p class={problem ? "problem" : "muted"} role="status">
        {problem ||
          (listing.model
            ? "This folder holds a model."
            : "Look for a folder with config.json and safetensors.")}
      </p>
      <footer class="row">
        <Button onClick={onClose}>Cancel</Button>
        <Button type="submit" kind="primary">
          Add
        </Button>
      </footer>
    </Dialog>
  );
}
