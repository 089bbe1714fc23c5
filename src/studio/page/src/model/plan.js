// Whether a model fits, and how to run it: each choice with its reason.

/** @import { Device, Facts, Needs, Overrides, Setting } from "./types" */
import { bytes, count, deviceName } from "./format.js";
import { state } from "./state.js";

// As in `mach check`: a model is tight unless it leaves this much beside a conversation of this length.
const WORKING_BYTES = 500e6;
const USEFUL_CONTEXT = 8192;

const DISK_WORTHY_BYTES = 2e9; // smaller models compute a prompt about as fast as a disk gives it back

/** Starting a model stops the running one, whose memory thus counts as free. @param {Device} device */
function room(device) {
  const memory = state.capabilities?.serving.device === device.name && state.statistics?.memory;
  if (!memory) return device.free_bytes;
  return device.free_bytes + memory.reserved_bytes + (device.name === "cpu" ? 0 : memory.weights_bytes);
}

/** @param {Needs} needs @param {number} tokens */
const need = (needs, tokens) =>
  needs.weight_bytes + needs.state_bytes + needs.token_bytes * Math.min(tokens, needs.max_context);

/** Devices come best first, and any after the CPU is slower still.
 * @param {Needs} needs @returns {Device | undefined} */
const bestDevice = (needs) =>
  state.devices.find((each) => each.name === "cpu" || need(needs, 64) <= room(each));

/** @param {Needs} needs */
export function fit(needs) {
  const device = bestDevice(needs);
  if (!device) return null;
  const ample = need(needs, USEFUL_CONTEXT) + WORKING_BYTES;
  const name = deviceName(device.name);
  const why = `Needs about ${bytes(ample)}, and the ${name} has ${bytes(room(device))} free`;
  if (ample <= room(device)) return { tone: "good", label: `Fits the ${name}`, why };
  if (need(needs, 64) <= room(device)) return { tone: "warning", label: `Tight on the ${name}`, why };
  return { tone: "bad", label: "Too large for this machine", why };
}

/** @typedef {{ value: string, why: string }} Choice */

/** @param {Facts} facts @returns {Choice} */
function chooseDevice(facts) {
  const [first] = state.devices;
  const best = bestDevice(facts);
  if (!best) return { value: "auto", why: "The server takes the fastest device that it finds." };
  let why = `It is the fastest device here, and has ${bytes(room(best))} free.`;
  if (best !== first)
    why = `The ${deviceName(first.name)} has ${bytes(room(first))} free, too little for this model.`;
  else if (best.name === "cpu") why = `No usable GPU was found. ${bytes(room(best))} of memory is free.`;
  return { value: best.name, why };
}

/** @param {Facts} facts @param {string} name @returns {Choice} */
function chooseContext(facts, name) {
  const device = state.devices.find((each) => each.name === name);
  if (!device) return { value: "", why: "The server takes the longest that fits." };
  const spare = room(device) - need(facts, 0) - WORKING_BYTES;
  const tokens = (0.75 * spare) / facts.token_bytes; // the rest is for a draft, other streams and the cache
  if (tokens >= facts.max_context) {
    const size = bytes(facts.max_context * facts.token_bytes);
    return { value: `${facts.max_context}`, why: `The model's whole context fits, in up to ${size}.` };
  }
  if (tokens < 1024) return { value: "", why: "Memory is short, so the server takes whatever fits." };
  const value = 2 ** Math.floor(Math.log2(tokens));
  const why = `The model takes ${count(facts.max_context)} tokens, but its weights leave ${bytes(spare)}.`;
  return { value: `${value}`, why };
}

/** @param {string} id */
const isDownloaded = (id) => state.models?.some((each) => each.id === id && each.state === "draft");

/** @param {Facts} facts @param {string} device @returns {Choice} */
function chooseDraft({ draft }, device) {
  if (!draft)
    return { value: "", why: "None is published for this model, so it guesses only repeats of its prompt." };
  if (device === "cpu" && !isDownloaded(draft))
    return { value: "", why: "On a CPU, a draft costs about what it saves." };
  if (!isDownloaded(draft)) return { value: "", why: `Its draft, ${draft}, is not downloaded.` };
  return { value: draft, why: "A draft proposes several tokens a step, and changes no reply." };
}

/** @param {Facts} facts @returns {Choice} */
const chooseCache = (facts) =>
  facts.weight_bytes >= DISK_WORTHY_BYTES
    ? {
        value: "disk",
        why: "Long prompts take this model a while, so up to 20 GB of them outlive a restart.",
      }
    : { value: "memory", why: "This model is small, so prompts are quick to compute again after a restart." };

/** What Studio would choose. The context and the draft follow the user's device.
 * @param {Facts} facts @param {Overrides} overrides @returns {Record<Setting, Choice>} */
export function plan(facts, overrides) {
  const device = chooseDevice(facts);
  const used = overrides.device || device.value;
  return {
    device,
    context: chooseContext(facts, used),
    draft: chooseDraft(facts, used),
    cache: chooseCache(facts),
  };
}

/** The flags of `mach serve`. @param {Facts} facts @param {Overrides} overrides */
export function flagsFor(facts, overrides) {
  const chosen = plan(facts, overrides);
  const value = (/** @type {Setting} */ setting) => overrides[setting] || chosen[setting].value || null;
  const alone = value("draft") === "off";
  return {
    device: value("device"),
    context: value("context"),
    "target-only": alone,
    "draft-dir": alone ? null : value("draft"),
    "no-prefix-cache": value("cache") === "off",
    "disk-kv": value("cache") === "disk",
    port: state.settings.port || null,
  };
}
