// The API key: kept for this tab, and asked for when the server wants one.

import { $ } from "./dom.js";

const NAME = "parley-key";
const dialog = $("key-dialog");
let entered = Promise.withResolvers();

export const key = () => sessionStorage.getItem(NAME) ?? "";

/** Resolves once a key is entered. If the dialog is dismissed, the button in the header brings it back. */
export function askForKey() {
  open(key() ? "The server did not accept that key." : "");
  return entered.promise;
}

function open(problem) {
  $("key-problem").textContent = problem;
  $("key-change").hidden = false;
  if (!dialog.open) dialog.showModal();
}

$("key-change").hidden = !key();
$("key-change").onclick = () => open("");
dialog.onsubmit = () => {
  sessionStorage.setItem(NAME, $("key").value.trim());
  $("key").value = "";
  entered.resolve();
  entered = Promise.withResolvers();
};
