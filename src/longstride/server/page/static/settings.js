// The settings dialog. A chat keeps its settings as they were typed, and they become a request's fields here.

import { byId, hasKeyboard } from "./dom.js";
import { preference } from "./preferences.js";

const NUMBERS = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens", "seed"];
const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = [...form.elements].filter((field) => field.name);
const latest = preference("localStorage", "settings", {});

export const settingsForNewChat = () => ({ ...latest.get() });

/** Opens the dialog, and gives the new settings to `onChange` however it is closed. */
export function editSettings(settings, onChange) {
  for (const field of fields) field.value = settings[field.name] ?? "";
  checkSchema();
  dialog.onclose = () => {
    const given = fields.filter((field) => field.value.trim());
    const changed = Object.fromEntries(given.map((field) => [field.name, field.value]));
    if (JSON.stringify(changed) === JSON.stringify(settings)) return;
    latest.set(changed);
    onChange(changed);
  };
  dialog.showModal();
  if (hasKeyboard()) fields[0].focus(); // or else the heading has the focus, and no keyboard covers the fields
}

/** A request's fields. The page draws the seed itself, so that an answer that is stopped has one too. */
export function requestOf(model, settings) {
  const request = { model, usual_sampling: true, seed: crypto.getRandomValues(new Uint32Array(1))[0] };
  for (const name of NUMBERS) if (settings[name]) request[name] = Number(settings[name]);
  if (settings.system) request.system = settings.system;
  if (settings.think) request.think = settings.think === "true";
  // It goes as text, since JSON.parse would reorder numeric keys and round large numbers.
  if (settings.json_schema) request.json_schema = settings.json_schema;
  return request;
}

function checkSchema() {
  const field = form.elements.json_schema;
  try {
    JSON.parse(field.value.trim() || "{}");
    field.setCustomValidity("");
  } catch (error) {
    field.setCustomValidity(`This is not JSON: ${error.message}`);
  }
}

form.elements.json_schema.oninput = checkSchema;
byId("clear-settings").onclick = () => {
  form.reset();
  checkSchema();
};
