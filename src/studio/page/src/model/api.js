// Calls to the supervisor, with the key that the page's address brought.

export class Refusal extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Moves the key out of the address bar. Storage, unlike a cookie, is not shared with other ports. */
export function takeKey() {
  const key = /^#key=(\w+)$/.exec(location.hash)?.[1];
  if (!key) return;
  localStorage.setItem("key", key);
  history.replaceState(null, "", "/");
}

/** @param {string} action @param {object} request @returns {Promise<any>} */
export async function call(action, request = {}) {
  const response = await fetch(`/api/${action}`, {
    method: "POST",
    headers: { Authorization: `Bearer ${localStorage.getItem("key")}` },
    body: toJson(request),
  }).catch(() => {
    throw new Refusal(0, "Studio is not running");
  });
  if (!response.ok) throw new Refusal(response.status, await response.text());
  return response.json();
}

/** Half of a surrogate pair, as cutting a text can leave, has no UTF-8. @param {object} value */
export const toJson = (value) =>
  JSON.stringify(value, (_, each) => (typeof each === "string" ? each.replace(/\p{Cs}/gu, "\ufffd") : each));
