// Shows a chat's turns, lets a question be edited, and follows an answer down the screen as it grows.

import { AnswerView } from "./answer-view.js";
import { focusComposer } from "./composer.js";
import { byId, copyButton, fitHeight, iconButton, make, setChildren, submitOnEnter } from "./dom.js";

const scroller = byId("scroller");
const views = new WeakMap(); // for each turn
let isFollowing = true;
let lastTop = 0;

/** `actions` has edit(turn, text), which resolves to whether that was accepted, regenerate and compare. */
export function showTurns(turns, actions, { run, ...state }) {
  for (const turn of turns) {
    if (!views.has(turn)) views.set(turn, new TurnView(turn, actions));
    const isLast = turn === turns.at(-1);
    views.get(turn).update({ ...state, run: run?.turn === turn ? run : null, isBusy: Boolean(run), isLast });
  }
  setChildren(byId("turns"), turns.map((turn) => views.get(turn).element));
  byId("welcome").hidden = turns.length > 0;
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
}

export function followNewest() {
  isFollowing = true;
}

export function editQuestion(turn) {
  views.get(turn)?.edit();
}

// Scrolling up lets go of the answer, and reaching the end takes hold again.
scroller.onscroll = () => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  isFollowing = isAtEnd || (isFollowing && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};

class TurnView {
  #turn;
  #actions;
  #answer;
  #question;
  #edit = iconButton("edit", "Edit", () => this.edit());
  #editor;

  constructor(turn, actions) {
    this.#turn = turn;
    this.#actions = actions;
    this.#answer = new AnswerView(turn.answer, {
      regenerate: () => actions.regenerate(turn),
      compare: () => actions.compare(turn),
    });
    this.#question = make(
      "div.question",
      {},
      make("div.pictures", {}, ...turn.pictures.map((src) => make("img", { src, alt: "Your picture" }))),
      make("div.actions", {}, copyButton("Copy message", () => turn.question), this.#edit),
      turn.question && make("div.bubble.verbatim", { dir: "auto" }, turn.question),
    );
    this.element = make("article", {}, this.#question, this.#answer.element);
  }

  update(state) {
    this.#edit.ariaDisabled = state.isBusy;
    this.#answer.update(state);
  }

  edit() {
    if (this.#edit.ariaDisabled === "true" || this.#editor?.isConnected) return;
    const area = make("textarea", { value: this.#turn.question, rows: 1, ariaLabel: "Edited message", dir: "auto" });
    const close = () => {
      this.#editor.replaceWith(this.#question);
      focusComposer();
    };
    const cancel = make("button", { type: "button", onclick: close }, "Cancel");
    this.#editor = make("form.editor", {}, area, make("footer", {}, cancel, make("button.primary", {}, "Send")));
    // The editor stays open until the server has accepted the text, so a refusal loses nothing.
    this.#editor.onsubmit = async (event) => {
      event.preventDefault();
      const hasContent = area.value.trim() || this.#turn.pictures.length;
      if (hasContent && (await this.#actions.edit(this.#turn, area.value))) close();
    };
    this.#editor.addEventListener("keydown", (event) => event.key === "Escape" && close());
    area.oninput = () => fitHeight(area);
    submitOnEnter(area);
    this.#question.replaceWith(this.#editor);
    fitHeight(area);
    area.focus();
  }
}
