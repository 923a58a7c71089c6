// The Speech card: the microphone or a file, to its transcript.

import { checkServer } from "./api.js";
import { $, plural, setRunning, showProblem } from "./dom.js";
import { Levels } from "./levels.js";
import { microphone, recording } from "./sources.js";
import { transcribe, transcribeUpload } from "./stream.js";
import { Transcript } from "./transcript.js";

const levels = new Levels($("levels"));
let stop = null; // what the button does while something runs

const note = (text) => ($("speech-note").textContent = text);

/** Runs `task(model, on, signal)`, which resolves with the audio's duration. */
async function hear(name, task) {
  const running = new AbortController();
  const transcript = new Transcript(name);
  const on = {
    audio: (block) => levels.add(block),
    partial: (message) => transcript.partial(message),
    final: (message) => transcript.final(message),
  };
  stop = () => running.abort();
  setRunning($("record"), "Stop");
  showProblem("speech");
  note("Connecting");
  try {
    await checkServer();
    running.signal.throwIfAborted();
    const { duration } = await task($("speech-model").value, on, running.signal);
    const { length } = transcript.finals;
    transcript.show();
    note(`${length ? plural(length, "segment") : "No words"} in ${duration.toFixed(1)} s of audio`);
    showProblem("speech");
  } catch (error) {
    note(running.signal.aborted ? "Stopped" : "");
    showProblem("speech", running.signal.aborted ? null : error);
  }
  running.abort();
  stop = null;
  transcript.dropPartial();
  setRunning($("record"), null);
}

/** Stop ends the audio and waits for its last words. A second Stop does not wait. */
async function record(model, on, signal) {
  const listening = new AbortController();
  const source = await microphone(AbortSignal.any([signal, listening.signal]));
  const cancel = stop;
  stop = () => {
    listening.abort();
    note("Finishing");
    stop = cancel;
  };
  return transcribe(model, source, { ...on, ready: () => listening.signal.aborted || note("Listening") }, signal);
}

function hearFile(file) {
  if (!file) return;
  if (stop) return showProblem("speech", new Error("Stop this recording before you start another."));
  hear(file.name.replace(/\.\w+$/, ""), async (model, on, signal) => {
    note(`Transcribing ${file.name}`);
    const diarize = $("speakers").checked;
    const source = diarize ? null : await recording(file, () => $("paced").checked, signal);
    if (!source) return transcribeUpload(model, file, diarize, on, signal);
    return transcribe(model, source, on, signal, { recording: !$("paced").checked });
  });
}

export function startSpeech() {
  $("record").onclick = () => (stop ? stop() : hear("transcript", record));
  $("choose").onclick = () => $("file").click();
  $("file").onchange = ({ target }) => {
    hearFile(target.files[0]);
    target.value = ""; // so that the same file can be chosen again
  };

  // Anywhere on the page, or a near miss would make the browser leave it for the file.
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dropping", type === "dragover");
      if (type === "drop") hearFile(event.dataTransfer.files[0]);
    });
  }
}
