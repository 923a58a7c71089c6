// What the Speech card shows, and the buttons that copy and save it.

import { $, element, following } from "./dom.js";
import { srt, voice } from "./subtitles.js";

const UNSURE = 0.5;
const box = $("transcript");
let shown = null;

const clock = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;

function line(className, time, ...content) {
  return element("p", { className }, element("time", {}, time), element("span", { dir: "auto" }, ...content));
}

/** `text` has the spacing, which some scripts do without, so the words are found in it. */
function marked({ text, words }) {
  const content = [];
  let at = 0;
  for (const { word, confidence } of words) {
    const found = text.indexOf(word, at);
    if (found < 0 || confidence === undefined) continue;
    const marks = { className: confidence < UNSURE ? "unsure" : "", title: `${Math.round(100 * confidence)}% sure` };
    content.push(text.slice(at, found), element("span", marks, word));
    at = found + word.length;
  }
  return [...content, text.slice(at)];
}

/** It takes the place of the one before only when it has words of its own, so a failure erases nothing. */
export class Transcript {
  finals = [];

  constructor(name) {
    this.name = name;
  }

  get text() {
    return this.finals.map((final) => `${voice(final)}${final.text}\n`).join("");
  }

  partial({ text }) {
    this.dropPartial();
    // A screen reader would read out every revision.
    if (text) this.#append(Object.assign(line("partial", "…", text), { ariaHidden: "true" }));
  }

  final(final) {
    this.dropPartial();
    this.finals.push(final);
    const speaker = final.speaker ? [element("b", {}, voice(final))] : [];
    this.#append(line("final", clock(final.start), ...speaker, ...marked(final)));
  }

  dropPartial() {
    box.querySelector(".partial")?.remove();
  }

  show() {
    if (shown !== this) box.replaceChildren();
    shown = this;
    for (const button of $("exports").children) button.disabled = !this.finals.length;
  }

  #append(node) {
    this.show();
    following(box, () => box.append(node));
  }
}

function save(extension, content) {
  const href = URL.createObjectURL(new Blob([content], { type: "text/plain" }));
  element("a", { href, download: `${shown.name}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Not through `navigator.clipboard`, which plain HTTP beyond localhost does not have. */
function copy(text) {
  const fill = (event) => {
    event.preventDefault();
    event.clipboardData.setData("text/plain", text);
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return copied;
}

$("copy").onclick = () => ($("speech-note").textContent = copy(shown.text) ? "Copied" : "The browser would not copy.");
$("save-text").onclick = () => save("txt", shown.text);
$("save-srt").onclick = () => save("srt", srt(shown.finals));
