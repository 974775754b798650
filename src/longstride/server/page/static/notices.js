// Plain messages above the composer. Each topic has at most one, and none is shown twice.

import { byId, iconButton, make } from "./dom.js";

const shown = new Map();

/** Shows a message, with a button if there is an `action`: { label, run }. */
export function notify(topic, text, action) {
  if (!action && shown.get(topic)?.firstChild.textContent === text) return;
  for (const [other, notice] of shown) if (other === topic || notice.firstChild.textContent === text) dismiss(other);
  const act = () => {
    dismiss(topic);
    action.run();
  };
  const notice = make(
    `div.notice.${topic}`,
    {},
    make("span", {}, text),
    action && make("button", { onclick: act }, action.label),
    iconButton("close", "Dismiss", () => dismiss(topic)),
  );
  shown.set(topic, notice);
  byId("notices").append(notice);
}

export function dismiss(topic) {
  shown.get(topic)?.remove();
  shown.delete(topic);
}
