// A trace on the page: its caption, its lines, and a legend that follows the pointer.

import { badge, box, element, empty, fill, link, span, table } from "./dom.js";
import { duration, measure, sum } from "./format.js";
import { axes, colour, line, plot, selectByTouch, swatch, withGaps } from "./plot.js";
import { deviceName } from "./readings.js";
import { BUCKET } from "./series.js";
import uPlot from "./vendor/uPlot.esm.js";
import { time, zone } from "./zone.js";

/** @import { Device } from "./readings.js" */
/** @import { Point, Trace } from "./series.js" */
/** @typedef {Trace & { collection: string, devices: Device[], isIncrease: boolean }} Drawing */

/** A narrower selection is a click or a tap. */
const LEAST_PIXELS = 5;

export class TraceView {
  caption = span("caption");
  canvas = box("plot");
  legend = box("legend");
  #drawing = new AbortController();

  /** @param {(from: number, to: number) => void} zoom @param {AbortSignal} signal */
  constructor(zoom, signal) {
    this.zoom = zoom;
    signal.addEventListener("abort", () => this.#drawing.abort());
  }

  /** @param {string} [why] */
  clear(why) {
    this.#drawing.abort();
    this.#drawing = new AbortController();
    this.canvas.replaceChildren(...(why ? [empty(why)] : []));
    if (why) [this.caption, this.legend].forEach((part) => fill(part));
  }

  /** @param {Drawing} drawing */
  draw(drawing) {
    const { period, step, lines, isIncrease } = drawing;
    this.#showCaption(drawing);
    this.clear();
    const isEmpty = lines.every((line) => line.length === 0);
    if (isEmpty) this.canvas.append(empty("No values in this period."));

    // Each device has three series: its values, its minimums and its maximums.
    const gapped = lines.map(withGaps);
    const tables = gapped.map((points) =>
      [0, 1, 2, 3].map((at) => points.map((point) => point[at])),
    );
    const edge = { width: 0, stroke: "transparent", points: { show: false } };
    /** @type {uPlot.Band[]} */
    const bands = lines.map((_, at) => ({
      series: [3 * at + 3, 3 * at + 2],
      fill: colour(at, "26"),
    }));
    /** @param {uPlot} drawn */
    const setSelect = (drawn) => {
      const { left, width } = drawn.select;
      if (width >= LEAST_PIXELS)
        this.zoom(drawn.posToVal(left, "x"), drawn.posToVal(left + width, "x"));
    };
    /** @param {uPlot} drawn */
    const setCursor = ({ cursor, data }) =>
      this.#showLegend(drawing, cursor.idx == null ? null : data[0][cursor.idx]);
    const drawn = plot(
      this.canvas,
      {
        series: [{}, ...gapped.flatMap((points, at) => [line(points, at), edge, edge])],
        bands: step && !isIncrease ? bands : [],
        axes: axes(),
        padding: [12, 24, 0, isEmpty ? 44 : 0],
        scales: { x: { range: [period.from, period.to] } },
        cursor: {
          y: false,
          points: { show: false },
          drag: { setScale: false },
          bind: { dblclick: () => null },
        },
        hooks: { setSelect: [setSelect], setCursor: [setCursor] },
      },
      uPlot.join(/** @type {uPlot.AlignedData[]} */ (tables)),
      this.#drawing.signal,
    );
    selectByTouch(drawn);
    this.#showLegend(drawing, null);
  }

  /** @param {Drawing} drawing */
  #showCaption({ period, step, isIncrease, hasExpired }) {
    const kind = step >= BUCKET ? "from summaries" : "from raw readings";
    const means = step ? `Mean and range per ${duration(step)}, ${kind}` : "Raw readings";
    const ends = [period.from, period.to].map((end) => time(end, period.to - period.from < 10_000));
    fill(
      this.caption,
      element("strong", {}, isIncrease ? `Increase per ${duration(step)}` : means),
      span("muted", `${ends[0]} to ${ends[1]} ${zone}`),
      hasExpired && badge("raw expired", "calm"),
    );
  }

  /** @param {Drawing} drawing @param {number | null} cursor a time */
  #showLegend({ collection, devices, lines, step, isIncrease }, cursor) {
    const rows = lines.map((line, at) => {
      const away = (/** @type {Point} */ point) => Math.abs(point[0] - (cursor ?? 0));
      const nearest = line.reduce(
        (best, point) => (away(point) < away(best) ? point : best),
        line[0],
      );
      return { line, at, near: cursor === null ? line.at(-1) : nearest };
    });
    /** @param {Device} device */
    const name = (device) =>
      link("device", { collection, device: JSON.stringify(device) }, deviceName(device));
    /** @param {Point[]} line */
    const total = (line) =>
      measure(
        sum(line, (it) => it[isIncrease ? 1 : 4]),
        isIncrease,
      );
    const mean = isIncrease ? "Increase" : "Mean";
    fill(
      this.legend,
      table(rows, [
        ["Device", ({ at }) => [swatch(at), name(devices[at])], "wide"],
        [
          cursor === null ? "Latest" : "At the pointer",
          ({ near }) => (near ? time(near[5], step < 1000) : "–"),
          "muted",
        ],
        [step ? mean : "Value", ({ near }) => measure(near?.[1], step > 0), "number strong steady"],
        [
          "Lowest",
          ({ line }) => measure(Math.min(...line.map((it) => it[2])), isIncrease),
          "number",
        ],
        [
          "Highest",
          ({ line }) => measure(Math.max(...line.map((it) => it[3])), isIncrease),
          "number",
        ],
        [isIncrease ? "Total" : "Readings", ({ line }) => total(line), "number"],
      ]),
    );
  }
}
