// The stored form of a chat, and of an export. docs/page.md describes both.

export const VERSION = 1;
const EXPORT_NAME = "longstride-chats";

/** A random id. crypto.randomUUID is missing from pages that come by plain HTTP from another machine. */
export const newId = () => [...crypto.getRandomValues(new Uint32Array(3))].map((n) => n.toString(36)).join("");

export function newChat(settings, turns = []) {
  return { version: VERSION, id: newId(), revision: "", updated: Date.now(), settings, turns };
}

/** An answer with no tokens yet. `request` is all of its request but the messages, so it can be repeated. */
export function newAnswer(request) {
  return { request, tokens: [], steps: 0, seconds: 0, finish: "", error: "", comparison: null };
}

export const textOf = (answer) => answer.tokens.map((token) => token.text).join("");
export const reasoningOf = (answer) => answer.tokens.map((token) => token.reasoning).join("");
export const titleOf = (chat) => chat.turns[0]?.question.trim().slice(0, 80) || "Picture";

const isText = (value) => typeof value === "string";
const isNumber = Number.isFinite;
const listOf = (test) => (value) => Array.isArray(value) && value.every(test);
const orNull = (test) => (value) => value === null || test(value);
const having = (tests) => (value) =>
  value?.constructor === Object && Object.entries(tests).every(([name, test]) => test(value[name]));

const isAnswer = having({
  request: having({ model: isText }),
  tokens: listOf(having({ text: isText, reasoning: isText, drafter: orNull(isText) })),
  steps: isNumber,
  seconds: isNumber,
  finish: isText,
  error: isText,
  comparison: orNull(having({ seconds: isNumber, tokens: isNumber, differsAt: orNull(isNumber) })),
});
const isPicture = (value) => isText(value) && value.startsWith("data:image/");

/** Whether this page can show a record. One that is damaged, or of a later version, it cannot. */
export const isChat = having({
  version: (version) => version === VERSION,
  id: isText,
  revision: isText,
  updated: isNumber,
  settings: (settings) => having({})(settings) && Object.values(settings).every(isText),
  turns: listOf(having({ question: isText, pictures: listOf(isPicture), answer: isAnswer })),
});

export const exportText = (chats) => JSON.stringify({ format: EXPORT_NAME, version: VERSION, chats });

/** The records in an export, unchecked. Throws an error that is fit to show if the text is no export. */
export function readExport(text) {
  let data;
  try {
    data = JSON.parse(text);
  } catch {
    throw new Error("That file is not JSON, or it is cut short.");
  }
  if (data?.format !== EXPORT_NAME || !Array.isArray(data.chats)) {
    throw new Error("That file is not an export of Longstride's chats.");
  }
  if (data.version !== VERSION) throw new Error("That file comes from a later version of Longstride.");
  return data.chats;
}
