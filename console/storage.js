// What the browser keeps across reloads. It may be full or turned off, and the console then forgets.

/** @param {"localStorage" | "sessionStorage"} place */
const store = (place) => ({
  /** @param {string} key @returns {any} */
  get(key) {
    try {
      return JSON.parse(window[place].getItem(`sonde ${key}`) ?? "null");
    } catch {
      return null;
    }
  },
  /** @param {string} key @param {unknown} value */
  set(key, value) {
    try {
      window[place].removeItem(`sonde ${key}`);
      window[place].setItem(`sonde ${key}`, JSON.stringify(value));
    } catch {
      // There is no room, and an older value must not pass for this one.
    }
  },
});

export const forGood = store("localStorage");
export const forThisTab = store("sessionStorage");
