// uPlot, in the page's colours and in the chosen zone, following the size of its container.

import { span } from "./dom.js";
import { DAY, HOUR, MINUTE, SECOND, measure } from "./format.js";
import uPlot from "./vendor/uPlot.esm.js";
import { zone } from "./zone.js";

export const COLOURS = 8;
const MOST_DOTS = 120;
const FONT = "12px system-ui, sans-serif";

/** @param {string} name */
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

/** Read at each redraw, as the theme may change. @param {number} at @param {string} [alpha] */
export const colour =
  (at, alpha = "") =>
  () =>
    themed(`--series-${at % COLOURS}`) + alpha;

/** @param {number} at */
export const swatch = (at) => span(`swatch series-${at}`);

/** A tick's label, and what is added when the year, month or day changes. */
const TICKS = [
  [365 * DAY, "{YYYY}", null, null, null, null, null, null, 1],
  [28 * DAY, "{MMM}", "\n{YYYY}", null, null, null, null, null, 1],
  [DAY, "{D} {MMM}", "\n{YYYY}", null, null, null, null, null, 1],
  ...[
    [HOUR, "{HH}:{mm}"],
    [MINUTE, "{HH}:{mm}"],
    [SECOND, "{HH}:{mm}:{ss}"],
    [1, "{mm}:{ss}.{fff}"],
  ].map((tick) => [...tick, "\n{D} {MMM} {YYYY}", null, "\n{D} {MMM}", null, null, null, 1]),
];

/** @returns {uPlot.Axis[]} */
export function axes() {
  const grid = { stroke: () => themed("--grid"), width: 1 };
  const axis = { stroke: () => themed("--muted"), font: FONT, grid, ticks: { show: false } };
  /** @type {uPlot.Axis.Size} */
  const size = (_, labels) => 22 + 7 * Math.max(3, ...(labels ?? []).map((it) => it.length));
  /** @type {uPlot.Axis.DynamicValues} */
  const values = (_, ticks) => ticks.map((it) => measure(it));
  return [
    { ...axis, values: TICKS, space: 90, size: 44 },
    { ...axis, size, values, space: 44 },
  ];
}

/**
 * @param {HTMLElement} container @param {Omit<uPlot.Options, "width" | "height">} options
 * @param {uPlot.AlignedData} data @param {AbortSignal} signal
 */
export function plot(container, options, data, signal) {
  const size = () => ({ width: container.clientWidth, height: container.clientHeight });
  /** @param {number} millis */
  const tzDate = (millis) => uPlot.tzDate(new Date(millis), zone);
  const drawn = new uPlot(
    { ...size(), ms: 1, tzDate, legend: { show: false }, ...options },
    data,
    container,
  );
  const observer = new ResizeObserver(() => drawn.setSize(size()));
  observer.observe(container);
  const theme = matchMedia("(prefers-color-scheme: dark)");
  theme.addEventListener("change", () => drawn.redraw(), { signal });
  signal.addEventListener("abort", () => {
    observer.disconnect();
    drawn.destroy();
  });
  return drawn;
}

/**
 * Breaks a line where a pause is far longer than the usual one. Two points have no usual pause.
 * @param {number[][]} points each a time, then its values
 * @returns {(number | null)[][]}
 */
export function withGaps(points) {
  const pauses = points.map((point, at) => point[0] - (points[at - 1] ?? point)[0]);
  const sorted = pauses.filter((pause) => pause > 0).sort((a, b) => a - b);
  const usual = sorted.length > 1 ? sorted[(sorted.length - 1) >> 1] : 0;
  let last = -Infinity;
  return points.flatMap(([time, ...values], at) => {
    // uPlot keeps one value for each time, so those that tie are set a little apart.
    last = Math.max(time, last + 0.001);
    const point = [last, ...values.map((value) => (Number.isFinite(value) ? value : null))];
    if (pauses[at] <= 5 * usual) return [point];
    return [[time - pauses[at] / 2, ...values.map(() => null)], point];
  });
}

/**
 * The series for some points. One that no line reaches is a dot, and so are all if they are few.
 * @param {(number | null)[][]} points with their gaps @param {number} at @returns {uPlot.Series}
 */
export function line(points, at) {
  /** @param {number} at */
  const isAlone = (at) => points[at - 1]?.[1] == null && points[at + 1]?.[1] == null;
  const dots = new Set(
    points.filter((_, at) => points.length <= MOST_DOTS || isAlone(at)).map((it) => it[0]),
  );
  /** @param {uPlot} drawn */
  const filter = ({ data }) =>
    Array.from(data[0]).flatMap((time, at) => (dots.has(time) ? [at] : []));
  return {
    stroke: colour(at),
    width: 1.5,
    points: { show: false, filter, size: 5, fill: colour(at) },
  };
}

/** Lets a finger select a period, as uPlot lets a mouse. @param {uPlot} drawn */
export function selectByTouch(drawn) {
  let start = 0;
  /** @param {PointerEvent} event */
  const follow = ({ pointerType, type, clientX }) => {
    if (pointerType !== "touch") return;
    const { left, height } = drawn.over.getBoundingClientRect();
    if (type === "pointerdown") start = clientX - left;
    const end = type === "pointercancel" ? start : clientX - left;
    drawn.setSelect(
      { left: Math.min(start, end), width: Math.abs(end - start), top: 0, height },
      type === "pointerup",
    );
  };
  Object.assign(drawn.over, {
    onpointerdown: follow,
    onpointermove: follow,
    onpointerup: follow,
    onpointercancel: follow,
  });
}
