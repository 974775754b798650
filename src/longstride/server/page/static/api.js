// Calls the server. Every failure becomes a ServerError, whose message is fit to show.

import { apiKey } from "./key.js";

const SILENCE_MS = 60_000; // the server sends a keep-alive every 15 s
const UNREACHED = "The server cannot be reached. Check that it is running, and try again.";
const LOST = "The connection to the server was lost.";

export class ServerError extends Error {
  constructor(message, status = 0, code = null) {
    super(message);
    Object.assign(this, { status, code });
  }
}

export async function listModels() {
  const response = await call("v1/models", { signal: AbortSignal.timeout(SILENCE_MS) });
  const list = await response.json().catch(() => null);
  if (!Array.isArray(list?.data)) throw new ServerError(UNREACHED);
  return list.data;
}

/** Resolves once the server has accepted the request, to an async iterator of the answer's chunks. */
export async function startChat(body, signal) {
  const request = { ...body, stream: true, return_progress: true, return_speculation: true };
  const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(request), signal });
  return chunksOf(response);
}

async function call(path, options) {
  // Not Authorization, which a proxy in front may use for a login of its own.
  const headers = { "content-type": "application/json", ...(apiKey() && { "x-api-key": apiKey() }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new ServerError(UNREACHED);
  });
  if (response.ok) return response;
  const { error } = (await response.json().catch(() => null)) ?? {};
  throw new ServerError(explain(response.status, error), response.status, error?.code);
}

function explain(status, error) {
  if (status === 413) return "The chat is too large to send. Shorten the message, or start a new chat.";
  // An error of another shape most likely comes from a proxy.
  if (!error?.message) return status > 501 ? UNREACHED : `The request failed with HTTP status ${status}.`;
  if (status === 401) return apiKey() ? "The server did not accept that key." : "This server needs a key.";
  return error.message;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const watchdog = setTimeout(() => reader.cancel(), SILENCE_MS);
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    clearTimeout(watchdog);
    if (done) throw new ServerError(LOST);
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ServerError(chunk.error.message);
      yield chunk;
    }
  }
}
