// Joins the parts: which chat is open, what each action does to it, and when the page is drawn.

import { answer, compare, runs } from "./answers.js";
import { focusComposer, showBusy, startComposer } from "./composer.js";
import { byId } from "./dom.js";
import { newAnswer, newChat, textOf, titleOf } from "./format.js";
import { askForKey } from "./key.js";
import { pickModel, pickedModel, refreshModels } from "./models.js";
import { dismiss, notify } from "./notices.js";
import { preference } from "./preferences.js";
import { editSettings, requestOf, settingsForNewChat } from "./settings.js";
import { showChats, warnOfUnsaved } from "./sidebar.js";
import { count } from "./speed.js";
import * as store from "./store.js";
import { editQuestion, followNewest, showTurns } from "./transcript.js";

// The model may need this machine's cores, so drawing gets a small share of the time, within these gaps.
const DRAWING_SHARE = 0.1;
const [MIN_GAP_MS, MAX_GAP_MS] = [80, 500];
const PATIENCE_MS = 1000;
const showDrafts = preference("localStorage", "drafts", false);
let chat = newChat(settingsForNewChat());
let isDrawDue = false;
let nextDrawAt = 0;

function draw() {
  const start = performance.now();
  const run = runs.get(chat);
  const isStored = store.chats.has(chat);
  if (!isStored && chat.turns.length) return open(); // it has been deleted, here or in another tab
  const isModelLoaded = (pickedModel()?.status ?? "loaded") === "loaded";
  showBusy(Boolean(run));
  showTurns(run?.turns ?? chat.turns, actions, { run, showDrafts: showDrafts.get(), isModelLoaded });
  showChats(chat);
  byId("open-settings").classList.toggle("marked", Object.keys(chat.settings).length > 0);
  document.title = isStored ? `${titleOf(chat)} · Longstride` : "Longstride";
  nextDrawAt = start + Math.min(Math.max((performance.now() - start) / DRAWING_SHARE, MIN_GAP_MS), MAX_GAP_MS);
}

function drawSoon() {
  if (isDrawDue) return;
  isDrawDue = true;
  const drawDue = () => {
    isDrawDue = false;
    draw();
  };
  setTimeout(() => requestAnimationFrame(drawDue), nextDrawAt - performance.now());
}

function open(next = newChat(settingsForNewChat())) {
  chat = next;
  dismiss("request");
  pickModel(chat.turns.at(-1)?.answer.request.model);
  showAddress();
  followNewest();
  draw();
  focusComposer();
}

function showAddress() {
  const hash = store.chats.has(chat) ? `#${chat.id}` : "";
  if (location.hash !== hash) history.replaceState(null, "", location.pathname + hash);
}

/** Asks a question after the `earlier` turns. Resolves to whether the server accepted it, as soon as it has. */
function ask(earlier, question, pictures) {
  if (runs.has(chat)) return false;
  const request = requestOf(pickedModel()?.id ?? "", chat.settings);
  const turn = { question, pictures, answer: newAnswer(request) };
  dismiss("request");
  followNewest();
  return new Promise((resolve) => {
    const askWhy = setTimeout(() => refreshModels().then(drawSoon), PATIENCE_MS); // the model may be loading
    const onAccepted = () => {
      clearTimeout(askWhy);
      resolve(true);
      refreshModels(); // the request may have loaded one model, and unloaded another
    };
    answer(chat, [...earlier, turn], { onAccepted, onNews: drawSoon })
      .then(() => (byId("spoken").textContent = turn.answer.error || textOf(turn.answer)), showRefusal)
      .finally(() => {
        clearTimeout(askWhy);
        resolve(false);
      });
    draw();
    focusComposer();
  });
}

function showRefusal(error) {
  const context = pickedModel()?.max_model_len;
  const limit = context ? `, which holds ${count(context)} tokens` : "";
  const tooLong = `The chat is too long for this model${limit}. Shorten the message, or start a new chat.`;
  notify("request", error.code === "context_length_exceeded" ? tooLong : error.message);
  refreshModels(); // this asks for a key, or takes over the notice and withdraws it once the server is back
}

const actions = {
  regenerate: (turn) => ask(chat.turns.slice(0, -1), turn.question, turn.pictures),

  /** An edit of an earlier question starts a new chat, so that the turns after it are not lost. */
  async edit(turn, question) {
    if (runs.has(chat)) return false;
    const source = chat;
    const earlier = structuredClone(source.turns.slice(0, source.turns.indexOf(turn)));
    if (turn !== source.turns.at(-1)) chat = newChat({ ...source.settings });
    const isAccepted = await ask(earlier, question, turn.pictures);
    if (!isAccepted && !store.chats.has(chat)) chat = source;
    drawSoon();
    return isAccepted;
  },

  compare(turn) {
    if (runs.has(chat)) return;
    dismiss("request");
    compare(chat, turn, { onNews: drawSoon }).catch(showRefusal);
  },
};

const stop = () => runs.get(chat)?.stop();

startComposer({
  send: (question, pictures) => ask(chat.turns, question, pictures),
  stop,
  editLast: () => editQuestion(chat.turns.at(-1)),
});
byId("new-chat").onclick = () => open();
byId("show-drafts").checked = showDrafts.get();
byId("show-drafts").onchange = ({ target }) => {
  showDrafts.set(target.checked);
  draw();
};
byId("open-settings").onclick = () =>
  editSettings(chat.settings, (settings) => {
    chat.settings = settings;
    if (store.chats.has(chat)) store.save(chat);
    draw();
  });
byId("change-key").onclick = () =>
  askForKey("It is the server's --api-key. Leave it empty to forget it.", refreshModels);

addEventListener("keydown", (event) => {
  if (document.querySelector("dialog[open]")) return;
  if (event.key === "Escape" && !event.isComposing) stop();
  if (event.code === "KeyO" && event.shiftKey && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    open();
  }
});
addEventListener("beforeunload", (event) => store.unsaved.size && event.preventDefault());
addEventListener("hashchange", ({ newURL }) => open(store.findChat(newURL.split("#")[1])));

refreshModels();
await store.load().catch(() => notify("chats", "The browser's storage cannot be read, so no chats are listed."));
if (!runs.size) open(store.findChat(location.hash.slice(1)) ?? chat);
store.changes.addEventListener("change", () => {
  showAddress();
  warnOfUnsaved();
  drawSoon();
});
