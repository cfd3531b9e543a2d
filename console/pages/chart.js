// Any devices and field, from a year of summaries down to raw readings.

import { Failure, collections, repeat } from "../api.js";
import { deviceFinder } from "../devices.js";
import { address, badge, box, button, collectionPicker, element, empty, fill } from "../dom.js";
import { heading, labelled, notice, outlet, span, table } from "../dom.js";
import { DAY, HOUR, count, duration, measure, sum, time } from "../format.js";
import { COLOURS, axes, colour, plot, withGaps } from "../plot.js";
import { BUCKET, Readings, deviceName } from "../readings.js";
import uPlot from "../vendor/uPlot.esm.js";

/** @import { Device, Field, Period, Point, Trace } from "../readings.js" */

/** Each ends at the latest reading, and follows it. @type {Record<string, number>} */
const SPANS = {
  "1h": HOUR,
  "6h": 6 * HOUR,
  "1d": DAY,
  "7d": 7 * DAY,
  "30d": 30 * DAY,
  "1y": 365 * DAY,
  All: Infinity,
};
const FOLLOW_MILLIS = 15_000;
const MOST_DOTS = 120;
const SHORTEST_MILLIS = 10;
/** The years that a reading's time can have. */
const [EARLIEST, LATEST] = [Date.UTC(1678, 0), Date.UTC(2262, 0)];
const LEAD = "Drag to zoom in, and double-click to zoom out.";

/** @param {Visit} visit */
export async function chart({ root, parameters, signal }) {
  root.append(heading("Chart", LEAD));
  const page = outlet(root);
  try {
    const all = (await collections(signal)).filter((it) => !it.collection.options.plain);
    const named = all.find((it) => it.collection.name === parameters.get("collection"));
    const { collection } = named ?? all.find((it) => it.tally.readings > 0) ?? all[0] ?? {};
    const command = "sonde import readings.csv --collection plant.readings";
    if (!collection)
      return page.show(box("card", empty("There are no readings to draw yet.", command)));
    const names = all.map((it) => it.collection.name);
    const picker = collectionPicker(names, collection.name, (collection) => {
      location.hash = address("chart", { collection });
    });
    root.firstChild?.replaceWith(heading("Chart", LEAD, picker));
    const readings = new Readings(collection, signal);
    const isChosen = named && parameters.has("devices");
    const devices = isChosen
      ? listIn(parameters.get("devices")).filter(Array.isArray)
      : (await readings.devices("")).slice(0, 3);
    if (!isChosen && devices.length === 0) {
      return page.show(box("card", empty(`${collection.name} has no readings yet.`)));
    }
    const view = new Chart(collection, devices.slice(0, COLOURS), parameters, signal);
    page.show(view.element);
    repeat(FOLLOW_MILLIS, signal, () => view.follow(), page.fail);
  } catch (error) {
    page.fail(Failure.of(error));
  }
}

/** An address may hold anything. @param {string | null} json @returns {any[]} */
function listIn(json) {
  try {
    const list = JSON.parse(json ?? "[]");
    return Array.isArray(list) ? list : [];
  } catch {
    return [];
  }
}

class Chart {
  fieldPicker = element("select", { name: "field" });
  otherField = element("input", {
    name: "other",
    placeholder: "a.dotted.path",
    ariaLabel: "Field",
    hidden: true,
  });
  chips = box("chips");
  spanButtons = box("group");
  caption = span("caption");
  remarks = box("stack");
  canvas = box("plot");
  legend = box("legend");
  /** What is drawn. @type {Period | null} */
  shown = null;
  request = new AbortController();
  drawing = new AbortController();

  /** @param {Collection} collection @param {Device[]} devices @param {URLSearchParams} parameters @param {AbortSignal} signal */
  constructor(collection, devices, parameters, signal) {
    this.collection = collection;
    this.devices = devices;
    this.signal = signal;
    /** @type {Field} */
    this.field = listIn(parameters.get("field")).map(String);
    const [from, to] = ["from", "to"].map((end) => Date.parse(parameters.get(end) ?? ""));
    const name = Object.keys(SPANS).find((name) => name === parameters.get("span"));
    /** A period, or the name of a span. @type {Period | string | undefined} */
    this.wanted = from < to ? { from, to } : name;
    signal.addEventListener("abort", () =>
      [this.request, this.drawing].forEach((it) => it.abort()),
    );

    this.fieldPicker.onchange = () => {
      this.otherField.hidden = this.fieldPicker.value !== "";
      if (this.otherField.hidden) this.change({ field: listIn(this.fieldPicker.value) });
      else this.otherField.focus();
    };
    this.otherField.onchange = () => {
      this.otherField.hidden = true;
      this.change({ field: this.otherField.value.split(".").filter(Boolean) });
    };
    this.canvas.ondblclick = () => this.move(0, 4);
    const finder = deviceFinder(new Readings(collection, signal), (device) => {
      const others = this.devices.filter((it) => JSON.stringify(it) !== JSON.stringify(device));
      this.change({ devices: [...others, device].slice(-COLOURS) });
    });
    const moves = box(
      "group",
      button("‹", () => this.move(-0.5, 1), { ariaLabel: "Earlier", title: "Earlier" }),
      button("−", () => this.move(0, 4), { ariaLabel: "Zoom out", title: "Zoom out" }),
      button("+", () => this.move(0, 0.25), { ariaLabel: "Zoom in", title: "Zoom in" }),
      button("›", () => this.move(0.5, 1), { ariaLabel: "Later", title: "Later" }),
    );
    const choice = box(
      "toolbar",
      labelled("Field", this.fieldPicker),
      this.otherField,
      this.chips,
      finder,
    );
    const times = box("toolbar", this.caption, box("controls", this.spanButtons, moves));
    this.element = box(
      "stack",
      box("card open", choice),
      this.remarks,
      box("card", times, this.canvas, this.legend),
    );
  }

  /** @param {{ devices?: Device[], field?: Field, wanted?: Period | string }} changes */
  change(changes) {
    Object.assign(this, changes);
    history.pushState(null, "", this.address());
    this.load();
  }

  address() {
    const { collection, devices, field, wanted = "" } = this;
    /** @type {Record<string, string>} */
    const period =
      typeof wanted === "string"
        ? { span: wanted }
        : { from: new Date(wanted.from).toISOString(), to: new Date(wanted.to).toISOString() };
    const choice = { devices: JSON.stringify(devices), field: JSON.stringify(field) };
    return address("chart", { collection: collection.name, ...choice, ...period });
  }

  /** @param {number} shift in lengths of the period @param {number} scale */
  move(shift, scale) {
    const period = typeof this.wanted === "object" ? this.wanted : this.shown;
    if (!period) return;
    const length = period.to - period.from;
    const middle = period.from + length * (0.5 + shift);
    this.zoom(middle - (length * scale) / 2, middle + (length * scale) / 2);
  }

  /** @param {number} start @param {number} end */
  zoom(start, end) {
    const from = Math.min(Math.max(Math.floor(start), EARLIEST), LATEST);
    this.change({
      wanted: { from, to: Math.max(Math.min(Math.ceil(end), LATEST), from + SHORTEST_MILLIS) },
    });
  }

  /** It leaves alone a chart that is being read. */
  async follow() {
    const isInUse =
      this.canvas.matches(":hover") || this.canvas.ariaBusy === "true" || !this.otherField.hidden;
    if (!this.shown || (typeof this.wanted !== "object" && !isInUse)) await this.load();
  }

  async load() {
    this.request.abort();
    const { signal } = (this.request = new AbortController());
    this.showChoice();
    this.canvas.ariaBusy = "true";
    try {
      await this.fetch(new Readings(this.collection, signal));
    } catch (error) {
      if (signal.aborted) return;
      this.clear("Nothing is drawn.");
      fill(this.remarks, notice(Failure.of(error).message));
    }
    this.canvas.ariaBusy = "false";
  }

  /** @param {Readings} readings */
  async fetch(readings) {
    const { devices } = this;
    if (devices.length === 0) return this.clear("Add a device to draw it.");
    const [fields, extent] = await Promise.all([
      readings.fields(devices),
      readings.extent(devices),
    ]);
    if (this.field.length === 0) this.field = fields[0] ?? [];
    this.showFields(fields);
    if (!extent) return this.clear("These devices have no readings.");
    if (this.field.length === 0)
      return this.clear("Their latest readings hold no numbers. Name another field.");
    this.wanted ??= extent.to - extent.from > DAY ? "1d" : "All";
    const period =
      typeof this.wanted === "string" ? latest(SPANS[this.wanted], extent) : this.wanted;
    const trace = await readings.trace(devices, this.field, period, extent.from);
    readings.signal.throwIfAborted();
    this.showChoice();
    this.draw(trace, period);
  }

  showChoice() {
    const chips = this.devices.map((device, at) => {
      const remove = () =>
        this.change({ devices: this.devices.filter((_, other) => other !== at) });
      return span(
        "chip",
        swatch(at),
        span("name", deviceName(device)),
        button("×", remove, { ariaLabel: "Remove" }),
      );
    });
    fill(this.chips, chips);
    const spans = Object.keys(SPANS).map((wanted) => {
      return button(wanted, () => this.change({ wanted }), {
        ariaPressed: String(wanted === this.wanted),
      });
    });
    fill(this.spanButtons, spans);
  }

  /** @param {Field[]} fields */
  showFields(fields) {
    const values = new Set(
      [...fields, this.field].filter((it) => it.length > 0).map((it) => JSON.stringify(it)),
    );
    const options = [...values].map((value) =>
      element("option", { value }, listIn(value).join(".")),
    );
    fill(this.fieldPicker, options, element("option", { value: "" }, "Another…"));
    this.fieldPicker.value = JSON.stringify(this.field);
  }

  /** @param {string} [why] */
  clear(why) {
    this.drawing.abort();
    this.drawing = new AbortController();
    this.canvas.replaceChildren(...(why ? [empty(why)] : []));
    if (why) [this.caption, this.remarks, this.legend].forEach((part) => fill(part));
  }

  /** @param {Trace} trace @param {Period} period */
  draw({ step, lines, hasExpired }, period) {
    this.shown = period;
    const names = this.devices.map(deviceName);
    const kind = step >= BUCKET ? "from summaries" : "from raw readings";
    const resolution = step ? `Mean and range per ${duration(step)}, ${kind}` : "Raw readings";
    const ends = [period.from, period.to].map((end) => time(end, period.to - period.from < 10_000));
    fill(
      this.caption,
      element("strong", {}, resolution),
      span("muted", `${ends[0]} to ${ends[1]} UTC`),
      hasExpired && badge("raw expired", "calm"),
    );
    fill(this.remarks);
    this.clear();
    const isEmpty = lines.every((line) => line.length === 0);
    if (isEmpty) this.canvas.append(empty("No values in this period."));

    // Each device has three series: its means, its minimums and its maximums.
    const tables = lines
      .map(withGaps)
      .map((points) => [0, 1, 2, 3].map((at) => points.map((point) => point[at])));
    const edge = { width: 0, stroke: "transparent", points: { show: false } };
    const series = lines.flatMap((line, at) => {
      return [
        {
          stroke: colour(at),
          width: 1.5,
          points: { show: line.length <= MOST_DOTS, size: 5, fill: colour(at) },
        },
        edge,
        edge,
      ];
    });
    /** @type {uPlot.Band[]} */
    const bands = lines.map((_, at) => ({
      series: [3 * at + 3, 3 * at + 2],
      fill: colour(at, "26"),
    }));
    /** @param {uPlot} drawn */
    const setSelect = (drawn) => {
      const { left, width } = drawn.select;
      if (width > 3) this.zoom(drawn.posToVal(left, "x"), drawn.posToVal(left + width, "x"));
    };
    /** @param {uPlot} drawn */
    const setCursor = ({ cursor, data }) =>
      this.showLegend(names, lines, step, cursor.idx == null ? null : data[0][cursor.idx]);
    plot(
      this.canvas,
      {
        series: [{}, ...series],
        bands: step ? bands : [],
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
      this.drawing.signal,
    );
    this.showLegend(names, lines, step, null);
  }

  /**
   * @param {string[]} names @param {Point[][]} lines @param {number} step
   * @param {number | null} cursor a time
   */
  showLegend(names, lines, step, cursor) {
    const rows = lines.map((line, at) => {
      const away = (/** @type {Point} */ point) => Math.abs(point[0] - (cursor ?? LATEST));
      const near = line.reduce((best, point) => (away(point) < away(best) ? point : best), line[0]);
      return { line, at, near, readings: sum(line, (point) => point[4]) };
    });
    fill(
      this.legend,
      table(rows, [
        ["Device", ({ at }) => [swatch(at), names[at]], "wide"],
        [
          cursor === null ? "Latest" : "At the pointer",
          ({ near }) => (near ? time(near[0], step < 1000) : "–"),
          "muted",
        ],
        [
          step ? "Mean" : "Value",
          ({ near }) => measure(near?.[1], step > 0),
          "number strong steady",
        ],
        ["Lowest", ({ line }) => measure(Math.min(...line.map((point) => point[2]))), "number"],
        ["Highest", ({ line }) => measure(Math.max(...line.map((point) => point[3]))), "number"],
        ["Readings", ({ readings }) => count(readings), "number"],
      ]),
    );
  }
}

/** @param {number} at */
const swatch = (at) => span(`swatch series-${at}`);

/** @param {number} length @param {Period} extent @returns {Period} */
function latest(length, { from, to }) {
  if (length === Infinity) return { from: Math.min(from, to - 1000), to };
  // A clock that once ran far ahead must not hide the present.
  const end = from < Date.now() && to > Date.now() + DAY ? Date.now() : to;
  return { from: end - length, to: end };
}
