// Small helpers for making elements. Text only ever enters the page as text nodes.

export const byId = (id) => document.getElementById(id);

/** Makes an element from "tag.class.class". Children that are false, null or empty are left out. */
export function make(name, properties = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  element.append(...children.filter(Boolean));
  return element;
}

export function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  use.setAttribute("href", `#i-${name}`);
  svg.append(use);
  return svg;
}

export function iconButton(name, label, onclick) {
  return make("button.icon", { type: "button", title: label, ariaLabel: label, onclick }, icon(name));
}

export function copyButton(label, readText) {
  const button = iconButton("copy", label, async () => {
    await copy(readText());
    button.replaceChildren(icon("done"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1500);
  });
  return button;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A phone that reaches the server by plain HTTP has no clipboard API.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  document.execCommand("copy");
}

/** Changes an element's text only if it differs, so that a selection in it survives. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Gives a parent these children. Those that it already has stay in place, and keep their focus. */
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

export const hasKeyboard = () => !matchMedia("(pointer: coarse)").matches;

/** Makes Enter submit a text area's form. On a touch screen, and with Shift, it is still a new line. */
export function submitOnEnter(area) {
  area.addEventListener("keydown", (event) => {
    const isComposing = event.isComposing || event.keyCode === 229; // Safari says it only by the code
    if (event.key !== "Enter" || event.shiftKey || isComposing || !hasKeyboard()) return;
    event.preventDefault();
    area.form.requestSubmit();
  });
}

export function fitHeight(area) {
  area.style.height = "auto";
  area.style.height = `${area.scrollHeight}px`;
}
