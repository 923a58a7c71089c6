// One source of audio through the speech websocket.

import { modelPath, socket } from "./api.js";
import { sleep } from "./dom.js";

const MOST_UNSENT_BYTES = 1 << 20;

/** Calls `on.audio`, `on.partial` and `on.final` as it goes, and resolves with the `done` message. */
export function transcribe(model, source, on, query = {}) {
  const connection = socket(modelPath(model, "stream"), { sample_rate: source.rate, ...query });
  const isOpen = () => connection.readyState === WebSocket.OPEN;

  async function send() {
    for await (const block of source.blocks) {
      while (isOpen() && connection.bufferedAmount > MOST_UNSENT_BYTES) await sleep(20);
      if (!isOpen()) return;
      connection.send(Int16Array.from(block, (sample) => Math.max(-32768, Math.min(32767, sample * 32768))));
      on.audio?.(block);
    }
    if (isOpen()) connection.send(JSON.stringify({ type: "end" }));
  }

  return new Promise((resolve, reject) => {
    connection.onopen = () => send().catch(reject);
    connection.onclose = () => reject(new Error("The connection to the server was refused or lost."));
    connection.onmessage = ({ data }) => {
      const message = JSON.parse(data);
      if (message.type === "done") resolve(message);
      else if (message.type === "error") reject(new Error(message.message));
      else on[message.type]?.(message);
    };
  }).finally(() => connection.close());
}
