// Keeps the chats in IndexedDB, one record each, and in step with the other tabs.
//
// Nothing is dropped to make room, and no record is overwritten unread. Each write draws a new revision. A tab
// that finds a revision other than the one it knew saves its own chat under a new id, so both survive.

import { isChat, newId } from "./format.js";
import { SCOPE } from "./preferences.js";

/** The chats that can be shown, whether or not they could be saved. */
export const chats = new Set();
/** Records that are damaged or of a later version, by id. They stay as they are, and exports hold them. */
export const unreadable = new Map();
/** Chats whose last write failed. */
export const unsaved = new Set();
/** Chats that this tab is adding to, which another tab's changes must not replace. */
export const held = new Set();
/** Sends "change" when any of the above has changed. */
export const changes = new EventTarget();

const otherTabs = new BroadcastChannel(SCOPE);
const writing = new Map(); // for each chat, how many of its writes are queued
let database;
let queue = Promise.resolve();

export const findChat = (id) => [...chats].find((chat) => chat.id === id);

export function load() {
  return inOrder(async () => {
    for (const record of await transact("readonly", (records) => records.getAll())) adopt(record.id, record);
  });
}

/** Adds or updates a chat. If that fails, it joins `unsaved`, and is tried again after a deletion. */
export function save(chat) {
  chats.add(chat);
  writing.set(chat, (writing.get(chat) ?? 0) + 1);
  return inOrder(async () => {
    try {
      if (chats.has(chat)) await write(chat);
      unsaved.delete(chat);
    } catch {
      unsaved.add(chat);
    }
    if (writing.get(chat) > 1) writing.set(chat, writing.get(chat) - 1);
    else writing.delete(chat);
  });
}

export async function remove(ids) {
  await inOrder(async () => {
    const deleting = transact("readwrite", (records) => ids.forEach((id) => records.delete(id)));
    // Chats that never reached the disk can go even if there is no storage at all.
    await deleting.catch((error) => {
      if (ids.some((id) => findChat(id)?.revision !== "")) throw error;
    });
    for (const id of ids) {
      forget(id);
      otherTabs.postMessage(id);
    }
  });
  await Promise.all([...unsaved].map(save));
}

async function write(chat) {
  const knownId = chat.id;
  const saved = { id: knownId, revision: newId() };
  let rival;
  await transact("readwrite", (records) => {
    records.get(knownId).onsuccess = ({ target: { result: stored } }) => {
      if (stored && !(isChat(stored) && stored.revision === chat.revision)) {
        rival = stored;
        saved.id = newId();
      }
      records.put({ ...chat, ...saved });
    };
  });
  Object.assign(chat, saved);
  if (rival) adopt(knownId, rival);
  otherTabs.postMessage(chat.id);
}

/** Takes in what is stored under an id. A chat that is on show keeps its identity. */
function adopt(id, record) {
  const known = findChat(id);
  if (known && (held.has(known) || unsaved.has(known) || writing.has(known))) return;
  if (!isChat(record)) {
    forget(id);
    if (record) unreadable.set(id, record);
  } else if (!known) chats.add(record);
  else if (known.revision !== record.revision) Object.assign(known, record);
}

function forget(id) {
  const chat = findChat(id);
  chats.delete(chat);
  unsaved.delete(chat);
  unreadable.delete(id);
}

function inOrder(work) {
  const done = queue.then(work).finally(() => changes.dispatchEvent(new Event("change")));
  queue = done.catch(() => {});
  return done;
}

/** Runs one transaction. Once it has committed, resolves to the result of the request that `use` returned. */
async function transact(mode, use) {
  database ??= await open();
  return new Promise((resolve, reject) => {
    const transaction = database.transaction("chats", mode);
    const request = use(transaction.objectStore("chats"));
    transaction.oncomplete = () => resolve(request?.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open(SCOPE);
    request.onupgradeneeded = () => request.result.createObjectStore("chats", { keyPath: "id" });
    request.onerror = () => reject(request.error);
    request.onsuccess = () => {
      request.result.onclose = () => (database = undefined);
      resolve(request.result);
    };
  });
}

otherTabs.onmessage = ({ data: id }) =>
  inOrder(async () => adopt(id, await transact("readonly", (records) => records.get(id))));
