// Any devices and field, from a year of summaries down to raw readings.

import { Failure, collections, post, repeat } from "../api.js";
import { chooseCollection, listIn } from "../choice.js";
import { deviceFinder } from "../devices.js";
import {
  address,
  box,
  button,
  element,
  empty,
  failureNotice,
  fill,
  heading,
  labelled,
} from "../dom.js";
import { notice, outlet, span, toggles } from "../dom.js";
import { downloads } from "../download.js";
import { DAY, HOUR } from "../format.js";
import { COLOURS, swatch } from "../plot.js";
import { Readings, deviceName, fieldName } from "../readings.js";
import { Series } from "../series.js";
import { TraceView } from "../trace.js";
import { dropZone } from "../upload.js";

/** @import { Device, Period } from "../readings.js" */
/** @import { Trace } from "../series.js" */

/** Each ends at the field's latest value, and follows it. @type {Record<string, number>} */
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
const SHORTEST_MILLIS = 10;
/** The years that a reading's time can have. */
const [EARLIEST, LATEST] = [Date.UTC(1678, 0), Date.UTC(2262, 0)];

/** @param {Visit} visit */
export async function chart(visit) {
  const { root, parameters, signal } = visit;
  root.append(heading("Chart", "Drag to zoom in, and double-click to zoom out."));
  const page = outlet(root);
  try {
    const listed = (await collections(signal)).filter((it) => !it.collection.options.plain);
    const all = new Map(listed.map((it) => [it.collection.name, it]));
    const name = chooseCollection(
      "chart",
      visit,
      [...all.keys()],
      (it) => !!all.get(it)?.tally.readings,
    );
    const { collection } = all.get(name ?? "") ?? {};
    if (!collection) return page.show(box("card", dropZone("There are no readings to draw yet.")));
    const isChosen = parameters.has("collection") && parameters.has("devices");
    const devices = isChosen
      ? listIn(parameters.get("devices")).filter(Array.isArray)
      : (await new Readings(collection, signal).devices("")).slice(0, 3);
    if (!isChosen && devices.length === 0) {
      return page.show(box("card", empty(`${collection.name} has no readings yet.`)));
    }
    const view = new Chart(collection, devices, parameters, signal);
    page.show(view.element);
    repeat(FOLLOW_MILLIS, signal, () => view.follow(), page.fail);
  } catch (error) {
    page.fail(Failure.of(error));
  }
}

class Chart {
  fieldPicker = element("select", { name: "field" });
  measures = box("group");
  chips = box("chips");
  spanButtons = box("group");
  refusal = box("stack");
  failure = box("stack");
  /** What is drawn. @type {Trace | null} */
  shown = null;
  request = new AbortController();

  /** @param {Collection} collection @param {Device[]} devices @param {URLSearchParams} parameters @param {AbortSignal} signal */
  constructor(collection, devices, parameters, signal) {
    this.collection = collection;
    this.devices = this.admit(devices);
    this.path = listIn(parameters.get("field")).map(String);
    this.isIncrease = parameters.get("show") === "increase";
    const [from, to] = ["from", "to"].map((end) => Date.parse(parameters.get(end) ?? ""));
    const name = Object.keys(SPANS).find((name) => name === parameters.get("span"));
    /** A period, or the name of a span. @type {Period | string | undefined} */
    this.wanted = from < to ? { from, to } : name;
    signal.addEventListener("abort", () => this.request.abort());

    this.view = new TraceView((from, to) => this.zoom(from, to), signal);
    this.view.canvas.ondblclick = () => this.move(0, 4);
    this.fieldPicker.onchange = () => this.change({ path: listIn(this.fieldPicker.value) });
    const finder = deviceFinder(new Readings(collection, signal), (device) => {
      const others = this.devices.filter((it) => JSON.stringify(it) !== JSON.stringify(device));
      this.change({ devices: [...others, device] });
    });
    const moves = box(
      "group",
      button("‹", () => this.move(-0.5, 1), { ariaLabel: "Earlier", title: "Earlier" }),
      button("−", () => this.move(0, 4), { ariaLabel: "Zoom out", title: "Zoom out" }),
      button("+", () => this.move(0, 0.25), { ariaLabel: "Zoom in", title: "Zoom in" }),
      button("›", () => this.move(0.5, 1), { ariaLabel: "Later", title: "Later" }),
    );
    const save = downloads(collection.name, async (format) => {
      if (!this.shown) throw new Failure("Nothing is drawn.");
      return post("query", collection.name, JSON.stringify(this.shown.stages), { format }, signal);
    });
    const { caption, canvas, legend } = this.view;
    const times = box("toolbar", caption, box("controls", this.spanButtons, moves));
    this.element = box(
      "stack",
      box(
        "card open",
        box("toolbar", labelled("Field", this.fieldPicker), this.measures, this.chips, finder),
      ),
      this.refusal,
      this.failure,
      box("card", times, canvas, legend, box("toolbar", save)),
    );
  }

  /** As many of them as there are colours, with a message about the rest. @param {Device[]} devices */
  admit(devices) {
    const left = devices.slice(COLOURS).map(deviceName).join(", ");
    fill(
      this.refusal,
      left
        ? notice(`A chart has at most ${COLOURS} devices. Remove one to add ${left}.`, "warn")
        : null,
    );
    return devices.slice(0, COLOURS);
  }

  /** @param {{ devices?: Device[], path?: string[], isIncrease?: boolean, wanted?: Period | string }} changes */
  change(changes) {
    Object.assign(this, changes, { devices: this.admit(changes.devices ?? this.devices) });
    history.pushState(null, "", this.address());
    this.load();
  }

  address() {
    const { collection, devices, path, isIncrease, wanted = "" } = this;
    /** @type {Record<string, string>} */
    const period =
      typeof wanted === "string"
        ? { span: wanted }
        : { from: new Date(wanted.from).toISOString(), to: new Date(wanted.to).toISOString() };
    const choice = { devices: JSON.stringify(devices), field: JSON.stringify(path) };
    return address("chart", {
      collection: collection.name,
      ...choice,
      ...period,
      ...(isIncrease && { show: "increase" }),
    });
  }

  /** @param {number} shift in lengths of the period @param {number} scale */
  move(shift, scale) {
    const period = typeof this.wanted === "object" ? this.wanted : this.shown?.period;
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
    const { canvas } = this.view;
    const isInUse = canvas.matches(":hover") || canvas.ariaBusy === "true";
    if (!this.shown || (typeof this.wanted !== "object" && !isInUse)) await this.load();
  }

  async load() {
    this.request.abort();
    const { signal } = (this.request = new AbortController());
    this.showChoice();
    this.view.canvas.ariaBusy = "true";
    const outcome = await this.fetch(new Readings(this.collection, signal)).catch(Failure.of);
    if (signal.aborted) return;
    this.showChoice();
    this.view.canvas.ariaBusy = "false";
    fill(this.failure, outcome instanceof Failure && failureNotice(outcome, () => this.load()));
    if (outcome instanceof Failure || typeof outcome === "string") {
      this.shown = null;
      return this.view.clear(outcome instanceof Failure ? "Nothing is drawn." : outcome);
    }
    this.shown = outcome;
    const { collection, devices, isIncrease } = this;
    this.view.draw({ ...outcome, collection: collection.name, devices, isIncrease });
  }

  /** @param {Readings} readings @returns {Promise<Trace | string>} or why there is nothing to draw */
  async fetch(readings) {
    const { devices } = this;
    if (devices.length === 0) return "Add a device to draw it.";
    const fields = await readings.numericFields();
    if (fields.length === 0) return "This collection has no numbers.";
    if (this.path.length === 0)
      this.path = (await readings.usefulField(devices, fields))?.path ?? [];
    const key = JSON.stringify(this.path);
    fill(
      this.fieldPicker,
      fields.map((it) => element("option", { value: JSON.stringify(it.path) }, fieldName(it))),
    );
    this.fieldPicker.value = key;
    const field = fields.find((it) => JSON.stringify(it.path) === key);
    if (!field) return `This collection has no numbers in ${this.path.join(".")}.`;
    const series = new Series(readings, devices, field);
    const extent = await series.extent();
    if (!extent) return `These devices have no values of ${fieldName(field)}.`;
    // A live collection opens on its last day, and a file of history whole.
    this.wanted ??= extent.to - extent.from > DAY && extent.to > Date.now() - DAY ? "1d" : "All";
    const period =
      typeof this.wanted === "string" ? latest(SPANS[this.wanted], extent) : this.wanted;
    return this.isIncrease ? series.increases(period) : series.values(period, extent.from);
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
    fill(
      this.spanButtons,
      toggles(Object.keys(SPANS), this.wanted, (wanted) => this.change({ wanted })),
    );
    const measure = this.isIncrease ? "Increase" : "Values";
    fill(
      this.measures,
      toggles(["Values", "Increase"], measure, (it) =>
        this.change({ isIncrease: it === "Increase" }),
      ),
    );
  }
}

/** @param {number} length @param {Period} extent @returns {Period} */
function latest(length, { from, to }) {
  if (length === Infinity) return { from: Math.min(from, to - 1000), to };
  // A clock that once ran far ahead must not hide the present.
  const end = from < Date.now() && to > Date.now() + DAY ? Date.now() : to;
  return { from: end - length, to: end };
}
