// Calls to the running server, whose counters become the samples of the charts.

/** @import { Sample, Statistics } from "./types" */
import { state, update } from "./state.js";

export const HISTORY_SECONDS = 120;

/** @param {string} route @param {RequestInit} options */
export function askServer(route, options = {}) {
  const { url, key } = state.server;
  return fetch(url + route, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
}

/** @param {string} route */
export async function readServer(route) {
  const response = await askServer(route, { signal: AbortSignal.timeout(5000) });
  if (!response.ok) throw new Error(response.statusText);
  return response.json();
}

/** @param {number} part @param {number} whole */
const ratio = (part, whole) => (whole > 0 ? part / whole : null);

/** @param {Statistics} now @param {Statistics} before @returns {Sample} */
function sample(now, before) {
  const time = Date.now() / 1000;
  const { memory, time_to_first_token: wait } = now;
  return {
    time,
    decode: ratio(now.generated_tokens - before.generated_tokens, time - (state.samples.at(-1)?.time ?? 0)),
    prefill: ratio(now.prefill.tokens - before.prefill.tokens, now.prefill.seconds - before.prefill.seconds),
    wait: wait.count > before.time_to_first_token.count ? wait.last_seconds : null,
    memory: memory.weights_bytes + memory.running_bytes + memory.cached_bytes,
    cache: ratio(now.cache.cached_tokens, now.prompt_tokens),
    draft: ratio(now.specdec_accepted, now.specdec_drafted),
  };
}

/** If the server has died, the supervisor says so. Only silence is told here. */
export async function measure() {
  const { pid } = state.server;
  const isSame = () => pid === state.server.pid && state.server.state === "running";
  try {
    const capabilities = await readServer("/v1/capabilities"); // which change if a GPU is lost
    const statistics = await readServer("/v1/stats");
    if (!isSame()) return;
    const newest = sample(statistics, state.statistics ?? statistics);
    const kept = state.samples.filter((each) => each.time > newest.time - HISTORY_SECONDS - 2);
    update({ capabilities, statistics, samples: [...kept, newest], silent: false });
  } catch (error) {
    if (isSame() && error instanceof DOMException && error.name === "TimeoutError") update({ silent: true });
  }
}
