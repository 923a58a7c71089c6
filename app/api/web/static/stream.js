// The two ways to have speech heard: a source through the websocket, or a whole file as an upload.

import { LOST, modelPath, socket, upload } from "./api.js";
import { sleep } from "./dom.js";

const MAX_UNSENT_BYTES = 1 << 20;

/** Calls `on.audio`, `on.partial` and `on.final` as it goes, and resolves with the `done` message. */
export function transcribe(model, source, on, signal, query = {}) {
  signal.throwIfAborted();
  const connection = socket(modelPath(model, "stream"), { ...source.query, ...query });
  const isOpen = () => connection.readyState === WebSocket.OPEN;

  async function send() {
    for await (const { data, samples } of source.blocks) {
      while (isOpen() && connection.bufferedAmount > MAX_UNSENT_BYTES) await sleep(20);
      if (!isOpen()) return;
      connection.send(data);
      on.audio?.(samples);
    }
    if (isOpen()) connection.send(JSON.stringify({ type: "end" }));
  }

  return new Promise((resolve, reject) => {
    signal.addEventListener("abort", () => reject(signal.reason));
    connection.onopen = () => send().catch(reject);
    connection.onclose = () => reject(new Error(LOST));
    connection.onmessage = ({ data }) => {
      const message = JSON.parse(data);
      if (message.type === "done") resolve(message);
      else if (message.type === "error") reject(new Error(message.message));
      else on[message.type]?.(message);
    };
  }).finally(() => connection.close());
}

/** For a file that cannot be streamed, or whose speakers are wanted. Its finals all come at the end. */
export async function transcribeUpload(model, file, diarize, on, signal) {
  const fields = { model, response_format: "verbose_json", "timestamp_granularities[]": "word", diarize, file };
  const { segments, words, duration } = await upload("v1/audio/transcriptions", fields, signal);
  let at = 0;
  for (const { text, start, end, speaker } of segments) {
    const first = at;
    while (at < words.length && words[at].speaker === speaker && words[at].end <= end) at++;
    on.final({ text, start, speaker, words: words.slice(first, at) });
  }
  return { duration };
}
