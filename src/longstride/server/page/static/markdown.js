// Shows a model's Markdown. Nothing in it runs, and nothing is fetched.
//
// There are three fences. The parser takes HTML for text and makes links of pictures. The sanitiser passes
// only the tags below. And the content security policy forbids whatever might get past both.

import "./vendor/dompurify-3.5.2.js";
import { Marked } from "./vendor/marked-18.4.4.js";
import { copyButton, make, setChildren } from "./dom.js";

const parser = new Marked({
  breaks: true,
  tokenizer: { html: () => undefined, tag: () => undefined },
  renderer: {
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
    image({ href, text }) {
      const label = `Picture: ${text || href}`;
      return this.link({ href, text: label, tokens: [{ type: "text", text: label }] });
    },
  },
});

const SAFE = {
  ALLOWED_TAGS: [
    ..."div p br hr h1 h2 h3 h4 h5 h6 blockquote ul ol li pre".split(" "),
    ..."code em strong del a table thead tbody tr th td".split(" "),
  ],
  ALLOWED_ATTR: ["href", "start", "align", "class", "dir"],
  ADD_URI_SAFE_ATTR: ["start", "align", "dir"],
  ALLOWED_URI_REGEXP: /^(https?:\/\/|mailto:)/i,
  ALLOW_DATA_ATTR: false,
  ALLOW_ARIA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

const htmlOf = new WeakMap(); // of each block on show

/** Fills `parent`. Blocks that have not changed stay, so text can be selected while more comes in. */
export function showMarkdown(parent, text) {
  let blocks;
  try {
    blocks = parser.lexer(text).map((token) => parser.parser([token])).filter(Boolean);
  } catch {
    return parent.replaceChildren(make("div.verbatim", {}, text)); // it is nested too deeply to parse
  }
  const old = [...parent.children];
  const changed = blocks.findIndex((html, place) => htmlOf.get(old[place]) !== html);
  const kept = changed < 0 ? blocks.length : changed;
  setChildren(parent, [...old.slice(0, kept), ...elementsOf(blocks.slice(kept))]);
}

/** Shows a text as one block of code, whatever it holds. */
export function showCode(parent, text, language) {
  parent.replaceChildren(codeBlock(text, language));
}

/** An element for each block's HTML. They are sanitised together, since each call makes a document. */
function elementsOf(blocks) {
  const safe = DOMPurify.sanitize(blocks.map((html) => `<div class="block" dir="auto">${html}</div>`).join(""), SAFE);
  for (const link of safe.querySelectorAll("a[href]")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const code of safe.querySelectorAll("pre > code")) {
    const language = code.className.replace("language-", "");
    code.parentNode.replaceWith(codeBlock(code.textContent.replace(/\n$/, ""), language));
  }
  const elements = [...safe.children];
  elements.forEach((element, place) => htmlOf.set(element, blocks[place]));
  return elements;
}

function codeBlock(text, language) {
  const caption = make("figcaption", {}, make("span", {}, language), copyButton("Copy code", () => text));
  return make("figure.code", { dir: "ltr" }, caption, make("pre", {}, make("code", {}, text)));
}
