// The API key, and the dialog that asks for it. It is kept apart from the chats, so no export can hold it.

import { byId } from "./dom.js";
import { preference } from "./preferences.js";

const forTab = preference("sessionStorage", "key", "");
const remembered = preference("localStorage", "key", "");
const dialog = byId("key");
const form = dialog.querySelector("form");

export const apiKey = () => forTab.get() || remembered.get();

/** Opens the dialog, and calls `then` once a key has been given. An empty one forgets the key. */
export function askForKey(reason, then) {
  byId("key-reason").textContent = reason;
  form.elements.key.value = "";
  form.elements.remember.checked = remembered.get() !== "";
  form.onsubmit = () => {
    const key = form.elements.key.value.trim();
    forTab.set(key);
    remembered.set(form.elements.remember.checked ? key : "");
    then();
  };
  if (!dialog.open) dialog.showModal();
}

byId("cancel-key").onclick = () => dialog.close();
