// Gets answers from the server: a new one for a question, or an old one again with speculation off.

import { startChat } from "./api.js";
import { newAnswer, reasoningOf, textOf } from "./format.js";
import * as store from "./store.js";

const SAVE_MS = 1000; // the most of an answer that a reload can lose
// Drawing takes cores from a server on the same machine. To slow the plain answer would flatter speculation.
const COMPARE_NEWS_MS = 1000;

/**
 * The work in progress, for each chat that has any. A run has the `turns` to show and the `turn` being
 * worked on, the `answer` that is coming in, the server's `progress` through the prompt, and `stop`.
 */
export const runs = new Map();

/**
 * Answers the last of `turns`, which replace the chat's own once the server has accepted the request.
 * If it refuses, this throws, and the chat is as it was. A later failure is noted in the answer.
 */
export async function answer(chat, turns, { onAccepted, onNews }) {
  const turn = turns.at(-1);
  let savedAt = 0;
  const save = () => {
    chat.updated = savedAt = Date.now();
    return store.save(chat);
  };
  await running(chat, { turns, turn, answer: turn.answer }, onNews, async (run, signal) => {
    const chunks = await startChat(bodyOf(turns), signal);
    chat.turns = turns;
    save();
    onAccepted();
    try {
      for await (const chunk of chunks) {
        take(run, chunk);
        if (Date.now() > savedAt + SAVE_MS) save();
        onNews();
      }
    } catch (error) {
      if (signal.aborted) turn.answer.finish ||= "stopped";
      else if (!turn.answer.finish) turn.answer.error = error.message;
    }
    if (store.chats.has(chat)) await save(); // or else it has been deleted meanwhile
  });
}

/** Repeats a turn's request, seed and all, with speculation off, and notes how the two answers compare. */
export async function compare(chat, turn, { onNews }) {
  const body = { ...bodyOf(chat.turns.slice(0, chat.turns.indexOf(turn) + 1)), speculate: false };
  const plain = newAnswer(turn.answer.request);
  await running(chat, { turns: chat.turns, turn, answer: plain }, onNews, async (run, signal) => {
    let shownAt = 0;
    for await (const chunk of await startChat(body, signal)) {
      take(run, chunk);
      if (Date.now() < shownAt + COMPARE_NEWS_MS) continue;
      shownAt = Date.now();
      onNews();
    }
    const differsAt = firstDifference(turn.answer.tokens, plain.tokens);
    turn.answer.comparison = { seconds: plain.seconds, tokens: plain.tokens.length, differsAt };
    await store.save(chat);
  });
}

async function running(chat, fields, onNews, work) {
  const controller = new AbortController();
  const run = { ...fields, progress: null, stop: () => controller.abort() };
  runs.set(chat, run);
  store.held.add(chat);
  onNews();
  try {
    await work(run, controller.signal);
  } catch (error) {
    if (!controller.signal.aborted) throw error;
  } finally {
    runs.delete(chat);
    store.held.delete(chat);
    onNews();
  }
}

function bodyOf(turns) {
  const messages = turns.flatMap(({ question, pictures, answer }) => {
    const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
    const asked = { role: "user", content: parts.length ? [...parts, { type: "text", text: question }] : question };
    const answered = { role: "assistant", content: textOf(answer), reasoning_content: reasoningOf(answer) };
    return answered.content && answer !== turns.at(-1).answer ? [asked, answered] : [asked];
  });
  return { ...turns.at(-1).answer.request, messages };
}

function take(run, chunk) {
  const [{ speculation, finish_reason }] = chunk.choices;
  run.progress = chunk.prompt_progress ?? run.progress;
  run.answer.finish = finish_reason ?? run.answer.finish;
  if (!speculation) return;
  for (const token of speculation.tokens) run.answer.tokens.push(token);
  run.answer.steps = speculation.steps;
  run.answer.seconds = speculation.decode_seconds;
}

function firstDifference(ours, theirs) {
  for (let place = 0; place < Math.max(ours.length, theirs.length); place++) {
    const [one, other] = [ours[place], theirs[place]];
    if (one?.text !== other?.text || one?.reasoning !== other?.reasoning) return place;
  }
  return null;
}
