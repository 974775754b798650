// Shows how an answer was reached: its tokens by drafter, its rate, and its race with plain decoding.

import { icon, make } from "./dom.js";

const DRAFTERS = {
  lookup: "Repeats earlier text",
  recycle: "Reuses the model's earlier runners-up",
  grammar: "Follows the schema",
  model: "A smaller model",
  mtp: "A prediction head",
  prediction: "Follows a given prediction",
};

export const count = (number, digits = 0) =>
  number.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });

const mark = (drafter) => `mark.${Object.hasOwn(DRAFTERS, drafter) ? drafter : "other"}`;

/** Appends the "text" or the "reasoning" of some tokens, each in its drafter's colour. */
export function appendTokens(parent, tokens, part) {
  for (const { [part]: text, drafter } of tokens) {
    if (text) parent.append(drafter ? make(mark(drafter), { title: `Guessed by ${drafter}` }, text) : text);
  }
}

export function legend({ tokens }) {
  const totals = new Map();
  for (const { drafter } of tokens) if (drafter) totals.set(drafter, (totals.get(drafter) ?? 0) + 1);
  const guessed = [...totals].sort(([, one], [, other]) => other - one);
  return [
    ...guessed.map(([name, total]) => make(mark(name), { title: DRAFTERS[name] ?? "" }, `${name} ${count(total)}`)),
    make("span", {}, `no drafter ${count(tokens.filter((token) => !token.drafter).length)}`),
  ];
}

/** The clock starts at the first token, so that one is not counted. */
const rate = (tokens, seconds) => (tokens > 1 && seconds > 0 ? `${count((tokens - 1) / seconds, 1)} tokens/s` : "");

export function figures({ tokens: { length }, seconds, steps }) {
  if (!length) return [];
  const total = `${count(length)} ${length === 1 ? "token" : "tokens"}`;
  return [rate(length, seconds), `${count(length / steps, 2)} tokens per step`, total].filter(Boolean);
}

/** The two decoding times as bars. While `plain`, the second answer, comes in, there is no verdict. */
export function race(answer, plain) {
  const other = plain ? { seconds: plain.seconds, tokens: plain.tokens.length } : answer.comparison;
  const longest = Math.max(answer.seconds, other.seconds) || 1;
  const row = (label, seconds, tokens) => {
    const bar = make("div.bar");
    bar.style.width = `${(100 * seconds) / longest}%`;
    const time = make("span.time", { title: rate(tokens, seconds) }, `${count(seconds, 2)} s`);
    return [make("span", {}, label), bar, time];
  };
  const coming = `Answering again: ${count(other.tokens)} of ${count(answer.tokens.length)} tokens`;
  return [
    plain ? make("p.verdict", {}, coming) : verdict(answer),
    make(
      "div.bars",
      {},
      ...row("Speculation on", answer.seconds, answer.tokens.length),
      ...row("Speculation off", other.seconds, other.tokens),
    ),
    make("p.method", {}, "Decoding time from the first token to the last, with the same seed."),
  ];
}

function verdict({ tokens, seconds, comparison }) {
  if (comparison.differsAt !== null) {
    const text = `The text differs, from token ${count(comparison.differsAt + 1)}.`;
    const cause = "The model, the server's options or a date in the prompt may have changed since the first answer.";
    return make("p.verdict.differs", {}, `${text} ${cause}`);
  }
  const ratio = comparison.seconds / seconds;
  let speed = `${count(ratio > 1 ? ratio : 1 / ratio, 1)}× as ${ratio > 1 ? "fast" : "slow"} with speculation`;
  if (ratio < 1.05 && 1 / ratio < 1.05) speed = "about as fast with speculation";
  // With no guess kept, a gain could only be noise.
  if (ratio > 1 && !tokens.some((token) => token.drafter)) speed = "with no token guessed";
  const isTimed = seconds > 0 && comparison.seconds > 0; // a single step has no decoding time
  return make("p.verdict.same", {}, icon("done"), `Identical text${isTimed ? `, ${speed}` : ""}`);
}
