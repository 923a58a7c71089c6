// The Speech card: the microphone or a file, and its transcript.

import { $, element, following, plural, setRunning } from "./dom.js";
import { Levels } from "./levels.js";
import { microphone, recording } from "./sources.js";
import { transcribe } from "./stream.js";

const UNSURE = 0.5;
const transcript = $("transcript");
const levels = new Levels($("levels"));
let running = null;

const clock = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;

function line(className, time, ...content) {
  return element("p", { className }, element("time", {}, time), element("span", { dir: "auto" }, ...content));
}

function replacePartial(...lines) {
  following(transcript, () => {
    transcript.querySelector(".partial")?.remove();
    transcript.append(...lines);
  });
}

function partial({ text }) {
  // A screen reader would read out every revision.
  replacePartial(...(text ? [Object.assign(line("partial", "…", text), { ariaHidden: "true" })] : []));
}

function final({ text, start, words }) {
  // `text` has the spacing, which some scripts do without, so the words are found in it.
  const content = [];
  let at = 0;
  for (const { word, confidence } of words) {
    const found = text.indexOf(word, at);
    if (found < 0) continue;
    const marks = { className: confidence < UNSURE ? "unsure" : "", title: `${Math.round(100 * confidence)}% sure` };
    content.push(text.slice(at, found), element("span", marks, word));
    at = found + word.length;
  }
  replacePartial(line("final", clock(start), ...content, text.slice(at)));
}

async function hear(note, open) {
  running = new AbortController();
  const { signal } = running;
  transcript.replaceChildren();
  show(true, note);
  try {
    const on = { audio: (block) => levels.add(block), partial, final };
    const source = await open(signal);
    signal.addEventListener("abort", () => show(true, "Finishing"));
    const { duration } = await transcribe($("speech-model").value, source, on);
    const segments = transcript.querySelectorAll(".final").length;
    running.abort();
    show(false, `${segments ? plural(segments, "segment") : "No words"} in ${duration.toFixed(1)} s of audio`);
  } catch (error) {
    running.abort();
    show(false, "", error.name === "AbortError" ? "" : error.message);
  }
  replacePartial();
  running = null;
}

function show(busy, note, problem = "") {
  setRunning($("record"), busy, "Record");
  $("speech-note").textContent = note;
  $("speech-problem").textContent = problem;
}

function hearFile(file) {
  if (!file) return;
  if (running) $("speech-problem").textContent = "Stop this recording before you start another.";
  else hear(`Transcribing ${file.name}`, (signal) => recording(file, () => $("paced").checked, signal));
}

export function startSpeech() {
  $("record").onclick = () => (running ? running.abort() : hear("Listening", microphone));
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
