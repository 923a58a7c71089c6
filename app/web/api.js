// The server's routes. Addresses are relative, so the page also works under a route prefix.

import { askForKey, key } from "./key.js";

async function request(path, options) {
  for (;;) {
    const headers = key() ? { Authorization: `Bearer ${key()}` } : {};
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      throw error instanceof TypeError ? new Error("The server cannot be reached.") : error;
    });
    if (response.ok) return response;
    const body = await response.json().catch(() => ({}));
    if (response.status !== 401) throw failure(body.error ?? `The server answered with status ${response.status}.`);
    await askForKey();
  }
}

// OpenAI's errors are objects, and Triton's are strings.
const failure = (error) => new Error(error.message ?? error);

export const get = async (path) => (await request(path)).json();

/** Posts `body`, and yields the server-sent events of the reply. */
export async function* events(path, body, signal) {
  const response = await request(path, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const blocks = (rest + piece.value).split("\n\n");
    rest = blocks.pop();
    for (const data of blocks.map((block) => block.slice("data: ".length))) {
      if (data === "[DONE]") continue;
      const event = JSON.parse(data);
      if (event.error) throw failure(event.error);
      yield event;
    }
  }
}

export const modelPath = (model, route) => `v2/models/${model.split("/").map(encodeURIComponent).join("/")}/${route}`;

export function socket(path, query) {
  const url = new URL(`${path}?${new URLSearchParams(query)}`, location.href);
  url.protocol = url.protocol.replace("http", "ws");
  // A browser cannot set a websocket's headers, and a subprotocol cannot hold every character that a key can.
  const escaped = key().replace(/\W/g, (character) => `%${character.charCodeAt(0).toString(16)}`);
  return new WebSocket(url, escaped ? ["bearer-escaped", escaped] : []);
}
