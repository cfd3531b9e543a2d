// Numbers, durations and stored values as text.

import { time } from "./zone.js";

export const SECOND = 1000;
export const MINUTE = 60 * SECOND;
export const HOUR = 60 * MINUTE;
export const DAY = 24 * HOUR;

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number} number */
export const count = (number) => WHOLE.format(number);

/** @param {number} number */
export const short = (number) => (number < 100_000 ? count(number) : SHORT.format(number));

/** @param {number} number */
export const rate = (number) => (number > 0 && number < 10 ? number.toFixed(1) : short(number));

/** @param {number | undefined} number @param {boolean} [isRounded] as suits a mean */
export function measure(number, isRounded = false) {
  if (number === undefined || !Number.isFinite(number)) return "–";
  const whole = Math.ceil(Math.log10(Math.abs(number) + 1));
  const maximumSignificantDigits = Math.min(isRounded ? Math.max(4, whole + 2) : Infinity, 12);
  return number.toLocaleString("en", { maximumSignificantDigits });
}

/** @param {number} number @param {string} noun */
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** For a style. @param {number} share */
export const percent = (share) => `${(100 * share).toFixed(3)}%`;

/** @template T @param {T[]} items @param {(item: T) => number} of */
export const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);

/** @param {number} number */
export function bytes(number) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(number, 1)) / 10));
  const scaled = number / 1024 ** power;
  const unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power];
  return `${scaled.toFixed(power === 0 || scaled >= 100 ? 0 : 1)} ${unit}`;
}

/** In the largest unit that keeps it whole. @param {number} millis */
export function duration(millis) {
  const units = Object.entries({ d: DAY, h: HOUR, m: MINUTE, s: SECOND });
  const [name, length] = units.find((unit) => millis % unit[1] === 0) ?? ["ms", 1];
  return `${millis / length}${name}`;
}

/** Roughly. @param {number} millis */
export function age(millis) {
  const unit = [DAY, HOUR, MINUTE].find((length) => millis >= 2 * length) ?? SECOND;
  return duration(Math.max(1, Math.round(millis / unit)) * unit);
}

/** A value in Extended JSON, as people write it. @param {any} value @returns {string} */
export function plain(value) {
  if (value === "") return '""';
  if (value === null || typeof value !== "object") return String(value);
  if ("$minKey" in value) return "min";
  if ("$maxKey" in value) return "max";
  if ("$date" in value) {
    const millis = Number(value.$date.$numberLong ?? Date.parse(value.$date));
    return time(millis, millis % SECOND !== 0);
  }
  const [key] = Object.keys(value);
  if (/^\$(number|oid)/.test(key ?? "")) return String(value[key]);
  const parts = Object.entries(value).map(([name, part]) => `${name}: ${plain(part)}`);
  return Array.isArray(value) ? `[${value.map(plain).join(", ")}]` : `{${parts.join(", ")}}`;
}

/** JSON, with the integers that a double would round kept exact. @param {string} text */
export function parseExactly(text) {
  /** @param {string} _ @param {unknown} value @param {{ source?: string }} [context] */
  const revive = (_, value, context) => {
    const isRounded = typeof value === "number" && !Number.isSafeInteger(value);
    return isRounded && /^-?\d+$/.test(context?.source ?? "")
      ? BigInt(context?.source ?? 0)
      : value;
  };
  return JSON.parse(text, revive);
}
