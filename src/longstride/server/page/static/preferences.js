// Small values that outlast a reload: the key, the last settings, the text being typed.

/** Servers behind different path prefixes share an origin, but not their chats or their keys. */
export const SCOPE = `longstride:${location.pathname}`;

/** A value in "localStorage" or "sessionStorage". If the browser will not store it, memory still has it. */
export function preference(area, name, initial) {
  const key = `${SCOPE}:1:${name}`; // 1 is the version of these values' format
  let value = initial;
  try {
    const stored = JSON.parse(window[area].getItem(key));
    if (stored?.constructor === initial.constructor) value = stored;
  } catch {} // it is damaged, or storage is forbidden
  return {
    get: () => value,
    set(next) {
      value = next;
      try {
        window[area].removeItem(key);
        window[area].setItem(key, JSON.stringify(next));
      } catch {} // storage is full, or forbidden
    },
  };
}
