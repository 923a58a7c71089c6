// Small helpers. Strings enter the page only as text nodes.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Makes a change to a scrolling box, and keeps to its end unless the reader has scrolled away. */
export function following(box, change) {
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 32;
  change();
  if (atEnd) box.scrollTop = box.scrollHeight;
}

/** A button that stops what it started. It stays one element, so it keeps the keyboard's focus. */
export function setRunning(button, running, label) {
  button.textContent = running ? "Stop" : label;
  button.classList.toggle("running", running);
}

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
