// The Text card: a prompt, typed or spoken, and its reply.

import { $, element, following, plural, setRunning } from "./dom.js";
import { chat, continuation } from "./generate.js";
import { microphone } from "./sources.js";
import { transcribe } from "./stream.js";

const QUESTION_PAUSE_MS = 1000; // longer than a breath
const reply = $("reply");
let running = null;

/** Runs one task at a time, which `button` stops. Returns whether it succeeded. */
async function run(button, note, task) {
  const label = button.textContent;
  const other = button === $("send") ? $("ask") : $("send");
  running = new AbortController();
  setRunning(button, true);
  other.disabled = true;
  $("text-note").textContent = note;
  $("text-problem").textContent = "";
  try {
    $("text-note").textContent = await task(running);
    return true;
  } catch (error) {
    const stopped = error.name === "AbortError";
    $("text-note").textContent = stopped ? "Stopped" : "";
    $("text-problem").textContent = stopped ? "" : error.message;
    return false;
  } finally {
    running.abort();
    running = null;
    setRunning(button, false, label);
    other.disabled = false;
    reply.ariaBusy = "false";
  }
}

function showPiece({ text, reasoning }) {
  following(reply, () => {
    reply.querySelector(".reasoning").append(reasoning ?? "");
    reply.querySelector(".said").append(text ?? "");
  });
}

function showBeam({ index, text, score }, given) {
  const list = reply.querySelector("ol");
  while (list.children.length <= index) {
    list.append(element("li", {}, paragraph(given), element("span", { className: "score", title: "Log-probability" })));
  }
  list.children[index].querySelector(".said").append(text ?? "");
  list.children[index].querySelector(".score").textContent = score?.toFixed(2) ?? "";
}

function paragraph(given) {
  const span = (className, text = "") => element("span", { className }, text);
  return element("p", { dir: "auto" }, span("reasoning"), span("given", given), span("said"));
}

async function answer({ signal }) {
  const request = { model: $("text-model").value, prompt: $("prompt").value };
  for (const name of ["beams", "tokens", "temperature"]) request[name] = $(name).valueAsNumber;
  const [ask, given] = $("chat").checked ? [chat, ""] : [continuation, request.prompt];
  const ranked = request.beams > 1;
  reply.replaceChildren(ranked ? element("ol", {}) : paragraph(given));
  reply.ariaBusy = "true";

  const began = performance.now();
  let first, finish, tokens;
  for await (const piece of ask(request, signal)) {
    first ??= performance.now() - began;
    finish ??= piece.finish;
    if ("tokens" in piece) tokens = piece.tokens;
    else if (ranked) showBeam(piece, given.length > 48 ? `…${given.slice(-32)}` : given);
    else showPiece(piece);
  }
  if (!finish) throw new Error("The connection was lost before the reply ended.");

  const took = `in ${((performance.now() - began) / 1000).toFixed(1)} s`;
  if (ranked) return `${plural(reply.querySelectorAll("li").length, "beam")} ${took}, best first`;
  const cut = finish === "length" ? " · cut at the limit" : "";
  return `${plural(tokens, "token")} ${took} · first after ${Math.round(first)} ms${cut}`;
}

async function hearQuestion(listening) {
  const source = await microphone(listening.signal);
  const heard = [];
  const show = (...guess) => ($("prompt").value = [...heard, ...guess].join(" "));
  const on = {
    partial: ({ text }) => show(text),
    final: ({ text }) => {
      heard.push(text);
      show();
      listening.abort();
    },
  };
  await transcribe($("speech-model").value, source, on, { endpointing_ms: QUESTION_PAUSE_MS });
  if (!heard.length) throw new Error("No words were heard.");
  show();
  return "";
}

export function startText(canHear) {
  const form = $("request");
  form.onsubmit = (event) => {
    event.preventDefault();
    if (!running) run($("send"), "Generating", answer);
  };
  $("send").onclick = (event) => {
    if (!running) return;
    event.preventDefault(); // it is the Stop button now
    running.abort();
  };
  $("prompt").onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  $("beams").oninput = () => ($("temperature").disabled = $("beams").valueAsNumber > 1);

  $("ask").hidden = !canHear;
  $("ask").onclick = async () => {
    if (running) running.abort();
    else if (await run($("ask"), "Listening. A pause ends the question.", hearQuestion)) {
      $("chat").checked = true;
      $("send").focus();
      form.requestSubmit();
    }
  };
}
