// The box in which a message is typed, with its pictures. What is in it survives a reload and a refusal.

import { byId, fitHeight, hasKeyboard, iconButton, make, submitOnEnter } from "./dom.js";
import { notify } from "./notices.js";
import { preference } from "./preferences.js";

const MAX_SIDE = 1280; // pixels: a chat's pictures are all stored in the browser, and sent with every request
const area = byId("message");
const typed = preference("sessionStorage", "typed", "");
const sending = new Set(); // messages that have left the box, and that the server has not yet accepted
let pictures = [];

/** `send(question, pictures)` resolves to whether the server accepted them. */
export function startComposer({ send, stop, editLast }) {
  byId("composer").onsubmit = async (event) => {
    event.preventDefault();
    if (byId("send").hidden || !(area.value.trim() || pictures.length)) return;
    const message = { text: area.value, pictures };
    sending.add(message);
    fill("", []);
    const isAccepted = await send(message.text, message.pictures);
    sending.delete(message);
    if (isAccepted) remember();
    else fill(joined([message.text, area.value]), [...message.pictures, ...pictures]);
  };
  byId("stop").onclick = stop;
  area.addEventListener("keydown", (event) => {
    if (event.key !== "ArrowUp" || area.value) return;
    event.preventDefault();
    editLast();
  });
  fill(typed.get(), []);
}

export function showBusy(isBusy) {
  const hadFocus = document.activeElement === byId(isBusy ? "send" : "stop");
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
  if (hadFocus) focusComposer();
}

/** Not on a touch screen, where that would put a keyboard over the chat. */
export function focusComposer() {
  if (hasKeyboard()) area.focus();
}

const joined = (texts) => texts.filter(Boolean).join("\n\n");

function remember() {
  typed.set(joined([...[...sending].map((message) => message.text), area.value]));
}

function fill(text, newPictures) {
  area.value = text;
  fitHeight(area);
  remember();
  showPictures(newPictures);
}

function showPictures(newPictures) {
  pictures = newPictures;
  const thumbnail = (src, place) => {
    const remove = iconButton("close", "Remove picture", () => showPictures(pictures.toSpliced(place, 1)));
    return make("div", {}, make("img", { src, alt: "Picture to send" }), remove);
  };
  byId("pictures").replaceChildren(...pictures.map(thumbnail));
}

async function addPictures(files) {
  for (const file of files) {
    try {
      const picture = await shrunk(file);
      showPictures([...pictures, picture]);
    } catch {
      notify("request", `${file.name} is not a picture that this browser can read.`);
    }
  }
}

/** A picture as a JPEG's data URL, upright, on white, and without its metadata. */
async function shrunk(file) {
  const image = await createImageBitmap(file);
  const scale = Math.min(1, MAX_SIDE / Math.max(image.width, image.height));
  const [width, height] = [image.width, image.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = make("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(image, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

function takeFiles(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  if (byId("attach").hidden) notify("request", "This model takes only text.");
  else addPictures([...files]);
}

submitOnEnter(area);
area.oninput = () => {
  fitHeight(area);
  remember();
};
// Word processors put a picture of the selection beside its text.
area.addEventListener("paste", (event) => {
  if (!event.clipboardData.types.includes("text/plain")) takeFiles(event, event.clipboardData);
});
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.ondrop = (event) => takeFiles(event, event.dataTransfer);
byId("attach").onclick = () => byId("picture-file").click();
byId("picture-file").onchange = (event) => {
  takeFiles(event, event.target);
  event.target.value = "";
};
