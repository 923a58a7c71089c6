// Where audio comes from. A source has a `rate`, and `blocks`, which yields mono floats until `signal` aborts.

import { sleep } from "./dom.js";

const HIGHEST_RATE = 48000; // the server's
const FILE_RATE = 16000;
const MICROPHONE_PROBLEMS = {
  NotAllowedError: "The microphone is blocked. Allow it in the browser's settings for this site.",
  NotFoundError: "There is no microphone.",
};

export async function microphone(signal) {
  if (!navigator.mediaDevices) throw new Error("Browsers allow the microphone only on localhost or over HTTPS.");
  const media = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
    throw new Error(MICROPHONE_PROBLEMS[error.name] ?? `The microphone failed: ${error.message}`);
  });
  const release = () => media.getTracks().forEach((track) => track.stop());
  if (signal.aborted) release(); // while the browser was asking
  signal.throwIfAborted();
  signal.addEventListener("abort", release);

  // At the device's own rate where possible: Firefox does not resample a microphone.
  let context = new AudioContext();
  if (context.sampleRate > HIGHEST_RATE) {
    context.close();
    context = new AudioContext({ sampleRate: HIGHEST_RATE });
  }
  signal.addEventListener("abort", () => context.close());
  await context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
  signal.throwIfAborted();
  const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
  const capture = new AudioWorkletNode(context, "capture", mono);
  context.createMediaStreamSource(media).connect(capture);

  const waiting = [];
  let ended = false;
  let wake = () => {};
  capture.port.onmessage = ({ data }) => wake(waiting.push(data));
  signal.addEventListener("abort", () => wake());
  media.getAudioTracks()[0].onended = () => wake((ended = true)); // it was unplugged

  async function* blocks() {
    while (waiting.length || !(signal.aborted || ended)) {
      if (waiting.length) yield waiting.shift();
      else await new Promise((resolve) => (wake = resolve));
    }
  }
  return { rate: context.sampleRate, blocks: blocks() };
}

/** `paced()` says whether to keep to the clock. The server sends no partials while audio is waiting. */
export async function recording(file, paced, signal) {
  const decoder = new OfflineAudioContext(1, 1, FILE_RATE);
  const audio = await decoder.decodeAudioData(await file.arrayBuffer()).catch(() => {
    throw new Error(`This browser cannot read ${file.name} as audio.`);
  });
  const channels = Array.from({ length: audio.numberOfChannels }, (_, index) => audio.getChannelData(index));

  async function* blocks() {
    let due = performance.now();
    for (let at = 0; at < audio.length && !signal.aborted; ) {
      const block = new Float32Array(Math.min(paced() ? FILE_RATE / 20 : FILE_RATE, audio.length - at));
      for (const channel of channels) {
        for (let index = 0; index < block.length; index++) block[index] += channel[at + index] / channels.length;
      }
      at += block.length;
      due = paced() ? due + (1000 * block.length) / FILE_RATE : performance.now();
      yield block;
      if (due > performance.now()) await sleep(due - performance.now());
    }
  }
  return { rate: FILE_RATE, blocks: blocks() };
}
