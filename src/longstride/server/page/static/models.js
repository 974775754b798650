// The model picker. It asks the server again for as long as that is loading, or cannot be reached.

import { listModels } from "./api.js";
import { byId, make } from "./dom.js";
import { askForKey } from "./key.js";
import { dismiss, notify } from "./notices.js";
import { preference } from "./preferences.js";

const RETRY_MS = 2000;
const picker = byId("model");
const preferred = preference("localStorage", "model", "");
let cards = [];
let wanted = preferred.get();
let retry;

/** The card of the model that is picked, if the server has listed any. */
export const pickedModel = () => cards.find((card) => card.id === picker.value);

/** Picks a chat's own model, if the server has it. With no name, it is the one last picked by hand. */
export function pickModel(name) {
  wanted = name ?? preferred.get();
  showCards();
}

export async function refreshModels() {
  let isSettled = true;
  try {
    cards = (await listModels()).filter((card) => card.capabilities?.includes("chat") ?? true);
    showCards();
    isSettled = !cards.some((card) => card.status === "loading");
    if (!cards.length) notify("server", "None of this server's models can chat.");
    else if (pickedModel().status === "loading") notify("server", "The model is still loading.");
    else dismiss("server");
  } catch (error) {
    isSettled = error.status === 401;
    if (isSettled) needKey(error);
    else notify("server", error.message);
  }
  clearTimeout(retry);
  if (!isSettled) retry = setTimeout(refreshModels, RETRY_MS);
}

function needKey(error) {
  const ask = () => askForKey(error.message, refreshModels);
  notify("server", error.message, { label: "Enter key", run: ask });
  ask();
}

function showCards() {
  const usual = cards.find((card) => card.id === picker.value) ?? cards.find((card) => card.status === "loaded");
  picker.replaceChildren(...cards.map((card) => make("option", { value: card.id }, labelOf(card))));
  picker.value = (cards.find((card) => card.id === wanted) ?? usual ?? cards[0])?.id;
  picker.hidden = !cards.length;
  offerPictures();
}

/** A model's name without its owner or its folder, unless another would then read the same. */
function labelOf({ id, status = "loaded" }) {
  const short = (name) => name.split("/").findLast(Boolean) ?? name;
  const name = cards.some((other) => other.id !== id && short(other.id) === short(id)) ? id : short(id);
  return status === "loaded" ? name : `${name} (${status})`;
}

function offerPictures() {
  byId("attach").hidden = !pickedModel()?.capabilities?.includes("vision");
}

picker.onchange = () => {
  preferred.set((wanted = picker.value));
  offerPictures();
};
