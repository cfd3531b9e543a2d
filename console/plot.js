// uPlot, in the page's colours and in UTC, following the size of its container.

import { DAY, HOUR, MINUTE, SECOND, measure } from "./format.js";
import uPlot from "./vendor/uPlot.esm.js";

export const COLOURS = 8;
const FONT = "12px system-ui, sans-serif";

/** @param {string} name */
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

/** Read at each redraw, as the theme may change. @param {number} at @param {string} [alpha] */
export const colour =
  (at, alpha = "") =>
  () =>
    themed(`--series-${at % COLOURS}`) + alpha;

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
  const tzDate = (millis) => uPlot.tzDate(new Date(millis), "Etc/UTC");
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
 * Breaks a line where a pause is far longer than those around it.
 * @param {number[][]} points each a time, then its values
 * @returns {(number | null)[][]}
 */
export function withGaps(points) {
  /** @param {number} at */
  const pause = (at) => (at > 0 && at < points.length ? points[at][0] - points[at - 1][0] : 0);
  return points.flatMap((point, at) => {
    const usual = Math.max(pause(at - 1), pause(at + 1));
    if (usual === 0 || pause(at) <= 5 * usual) return [point];
    return [[point[0] - pause(at) / 2, ...point.slice(1).map(() => null)], point];
  });
}
