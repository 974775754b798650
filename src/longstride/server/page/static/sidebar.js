// The list of chats, and what can be done with them: open, export, import and delete.

import { runs } from "./answers.js";
import { byId, iconButton, make, setChildren, setText } from "./dom.js";
import { exportText, isChat, newId, readExport, titleOf } from "./format.js";
import { dismiss, notify } from "./notices.js";
import * as store from "./store.js";

const rows = new WeakMap(); // for each chat, or unreadable record

export function showChats(current) {
  const newestFirst = [...store.chats].sort((one, other) => other.updated - one.updated);
  setChildren(byId("chat-list"), [
    ...newestFirst.map((chat) => chatRow(chat, chat === current)),
    ...[...store.unreadable.values()].map((record) => row(record, "span", "A chat that cannot be read")),
  ]);
  byId("export-all").disabled = byId("delete-all").disabled = !everything().length;
}

export function warnOfUnsaved() {
  if (!store.unsaved.size) return dismiss("storage");
  if (document.querySelector(".notice.storage")) return;
  const text = "Not saved: the browser's storage is full or off. Export your chats, or delete old ones.";
  notify("storage", text, { label: "Export all", run: exportAll });
}

const everything = () => [...store.chats, ...store.unreadable.values()];
const exportAll = () => download(everything());

function chatRow(chat, isCurrent) {
  const item = row(chat, "a", titleOf(chat));
  Object.assign(item.firstChild, { href: `#${chat.id}`, ariaCurrent: isCurrent ? "page" : null });
  return item;
}

function row(record, tag, title) {
  if (!rows.has(record)) {
    const save = iconButton("export", "Export chat", () => download([record]));
    const drop = iconButton("delete", "Delete chat", () => deleteOne(record));
    rows.set(record, make("li", {}, make(tag, { dir: "auto" }), save, drop));
  }
  setText(rows.get(record).firstChild, title);
  return rows.get(record);
}

function download(records) {
  const href = URL.createObjectURL(new Blob([exportText(records)], { type: "application/json" }));
  make("a", { href, download: `longstride-chats-${new Date().toISOString().slice(0, 10)}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function deleteOne(record) {
  const canUndo = store.chats.has(record);
  if (!canUndo && !confirm("Delete this chat? It is damaged, or from a later version of Longstride.")) return;
  if ((await remove([record])) && canUndo) {
    notify("chats", "The chat is deleted.", { label: "Undo", run: () => store.save(record) });
  }
}

async function remove(records) {
  try {
    for (const record of records) runs.get(record)?.stop();
    await store.remove(records.map((record) => record.id));
    return true;
  } catch {
    notify("chats", "The browser's storage failed, so nothing was deleted.");
    return false;
  }
}

/** Adds the chats in a file. One that is here already is skipped, and another version of it is added too. */
async function importFile(file) {
  const records = readExport(await file.text());
  const readable = records.filter(isChat);
  const here = new Set([...store.chats].map((chat) => JSON.stringify(chat.turns)));
  const fresh = readable.filter((chat) => !here.has(JSON.stringify(chat.turns)));
  await Promise.all(fresh.map((chat) => store.save({ ...chat, id: newId(), revision: "" })));
  const counts = [
    [readable.length - fresh.length, "Already here"],
    [records.length - readable.length, "Damaged, or from a later version"],
  ];
  const others = counts.filter(([total]) => total).map(([total, what]) => ` ${what}: ${total}.`);
  notify("chats", `Chats imported: ${fresh.length}.${others.join("")}`);
}

byId("export-all").onclick = exportAll;
byId("import").onclick = () => byId("import-file").click();
byId("import-file").onchange = async ({ target }) => {
  await importFile(target.files[0]).catch((error) => notify("chats", error.message));
  target.value = "";
};
byId("delete-all").onclick = () => {
  if (confirm("Delete every chat in this browser? This cannot be undone.")) remove(everything());
};
// On a narrow screen the list is a popover, which gets out of the way once a chat is picked.
byId("sidebar").onclick = ({ target }) => {
  if (target.closest("a, #new-chat")) byId("sidebar").togglePopover(false);
};
