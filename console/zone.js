// The time zone that times are shown in, and that days follow.

import { forGood } from "./storage.js";

const OWN = Intl.DateTimeFormat().resolvedOptions().timeZone ?? "UTC";

export const ZONES = [...new Set([OWN, "UTC", ...Intl.supportedValuesOf("timeZone")])];

/** The browser's, unless the user has chosen another. @type {string} */
export let zone = ZONES.find((it) => it === forGood.get("zone")) ?? OWN;

/** Swedish writes a time as ISO 8601 does, with a space. */
const clockOfZone = () =>
  new Intl.DateTimeFormat("sv", { timeZone: zone, dateStyle: "short", timeStyle: "medium" });

let clock = clockOfZone();

/** @param {string} name */
export function chooseZone(name) {
  zone = name;
  clock = clockOfZone();
  forGood.set("zone", name);
}

/** @param {number} millis @param {boolean} [isExact] */
export function time(millis, isExact = false) {
  const date = new Date(millis);
  if (Number.isNaN(date.getTime())) return String(millis);
  return clock.format(date) + (isExact ? date.toISOString().slice(-5, -1) : "");
}

/** When the zone's clocks show a date, or a date and a time. @param {string} text */
export function instant(text) {
  /** @param {string} local */
  const asUtc = (local) => Date.parse(local.includes(" ") ? `${local.replace(" ", "T")}Z` : local);
  const offset = (/** @type {number} */ at) => asUtc(time(at, true)) - at;
  return asUtc(text) - offset(asUtc(text) - offset(asUtc(text)));
}
