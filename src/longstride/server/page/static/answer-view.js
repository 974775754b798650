// Shows one answer: its reasoning, its text, its figures and its buttons.

import { copyButton, icon, iconButton, make, setText } from "./dom.js";
import { reasoningOf, textOf } from "./format.js";
import { showCode, showMarkdown } from "./markdown.js";
import { appendTokens, count, figures, legend, race } from "./speed.js";

const ENDINGS = { length: "Cut off by the token limit, or by a full context.", stopped: "Stopped.", "": "Unfinished." };

export class AnswerView {
  #answer;
  #shown = {}; // what the text and the comparison were last drawn from
  #summary = make("summary");
  #reasoning = make("div.verbatim", { dir: "auto" });
  #fold = make("details.reasoning", {}, this.#summary, this.#reasoning);
  #text = make("div.text");
  #bar = make("progress", { ariaLabel: "Reading the prompt" });
  #note = make("p.note");
  #legend = make("div.legend");
  #figures = make("div.figures");
  #race = make("section.race", { ariaLabel: "Comparison" });
  #regenerate;
  #compare;
  #footer;

  constructor(answer, { regenerate, compare }) {
    this.#answer = answer;
    this.#regenerate = iconButton("again", "Regenerate", regenerate);
    const title = "Answer again with speculation off";
    this.#compare = make("button", { title, onclick: compare }, icon("compare"), "Compare");
    const copy = copyButton("Copy answer", () => textOf(answer));
    this.#footer = make("footer", {}, make("div.actions", {}, copy, this.#regenerate, this.#compare), this.#figures);
    this.#figures.title = `${answer.request.model}, seed ${answer.request.seed}`;
    const parts = [this.#fold, this.#text, this.#note, this.#bar, this.#legend, this.#footer, this.#race];
    this.element = make("div.answer", {}, ...parts);
  }

  /** `run` is the work on this turn, if there is any. `isBusy` says whether there is any in the chat. */
  update({ run, isBusy, isLast, showDrafts, isModelLoaded }) {
    const answer = this.#answer;
    const isLive = run?.answer === answer;
    const isWaiting = isLive && !answer.tokens.length;
    this.#showTokens(showDrafts);
    setText(this.#summary, isLive && !this.#text.textContent ? "Thinking…" : "Reasoning");
    setText(this.#note, isWaiting ? waiting(run.progress, isModelLoaded) : isLive ? "" : ending(answer));
    this.#note.classList.toggle("failed", Boolean(answer.error));
    this.#bar.hidden = !(isWaiting && run.progress);
    if (run?.progress) Object.assign(this.#bar, { max: run.progress.total, value: run.progress.processed });

    this.element.ariaBusy = isLive;
    this.element.classList.toggle("waiting", isWaiting);
    this.#footer.hidden = isWaiting;
    this.#regenerate.hidden = !isLast;
    this.#compare.hidden = !["stop", "length"].includes(answer.finish);
    // A disabled button would lose the keyboard's focus.
    this.#regenerate.ariaDisabled = this.#compare.ariaDisabled = isBusy;
    this.#showRace(run && !isLive ? run.answer : null);
  }

  #showTokens(showDrafts) {
    const answer = this.#answer;
    const from = this.#shown.showDrafts === showDrafts ? this.#shown.tokens : 0;
    if (from && from === answer.tokens.length) return;
    Object.assign(this.#shown, { showDrafts, tokens: answer.tokens.length });
    if (showDrafts) {
      if (!from) {
        this.#reasoning.replaceChildren();
        this.#text.replaceChildren(make("div.verbatim.drafts", { dir: "auto" }));
      }
      appendTokens(this.#reasoning, answer.tokens.slice(from), "reasoning");
      appendTokens(this.#text.firstChild, answer.tokens.slice(from), "text");
    } else {
      const text = textOf(answer);
      if (!from) this.#reasoning.replaceChildren();
      setText(this.#reasoning, reasoningOf(answer));
      if (answer.request.json_schema && text) showCode(this.#text, text, "json");
      else showMarkdown(this.#text, text);
    }
    this.#fold.hidden = !this.#reasoning.hasChildNodes();
    this.#legend.replaceChildren(...(showDrafts && answer.tokens.length ? legend(answer) : []));
    this.#figures.replaceChildren(...figures(answer).map((figure) => make("span", {}, figure)));
  }

  #showRace(plain) {
    const source = plain ?? this.#answer.comparison;
    if (plain || source !== this.#shown.race) this.#race.replaceChildren(...(source ? race(this.#answer, plain) : []));
    this.#shown.race = source;
  }
}

function waiting(progress, isModelLoaded) {
  if (progress) return `Reading the prompt: ${count(progress.processed)} of ${count(progress.total)} tokens`;
  return isModelLoaded ? "Waiting for the model…" : "Loading the model…";
}

function ending(answer) {
  return answer.error || (Object.hasOwn(ENDINGS, answer.finish) ? ENDINGS[answer.finish] : "");
}
