// Questions about a readings collection's devices and fields, as pipelines.

import { fields, query } from "./api.js";
import { plain } from "./format.js";

/** @typedef {unknown[]} Device a value for each device field, in canonical Extended JSON */
/** @typedef {{ from: number, to: number }} Period */

export const LISTED_DEVICES = 50;
/** How many fields are tried for one that varies. */
const TRIED_FIELDS = 30;
/** Names of numbers that label or place a reading, and measure nothing. */
const LABEL =
  /(^|[^a-z])(id|no|nr|seq|index|version|year|month|day|hour|lat|latitude|lon|lng|longitude)$|[a-z]Id$/;

/** @param {Device} device */
export const deviceName = (device) => device.map(plain).join(" · ");

/** @param {Field} field */
export const fieldName = (field) => field.path.join(".");

/** @param {number} millis */
export const date = (millis) => ({ $date: { $numberLong: String(millis) } });

/** An expression for a field's value. @param {Field} field */
export function valueOf({ path }) {
  if (path.every((name) => /^[^.$][^.]*$/.test(name))) return `$${path.join(".")}`;
  /** @type {unknown} */
  let input = "$$CURRENT";
  for (const name of path) input = { $getField: { field: { $literal: name }, input } };
  return input;
}

export class Readings {
  /** @param {Collection} collection @param {AbortSignal} signal */
  constructor({ name, options }, signal) {
    this.name = name;
    this.deviceFields = options.deviceFields;
    this.timeField = options.timeField;
    this.signal = signal;
  }

  /** A filter for some devices. @param {Device[]} devices @param {(field: string) => string} [path] */
  of(devices, path = (field) => field) {
    const each = devices.map((device) =>
      Object.fromEntries(
        this.deviceFields.map((name, at) => [path(name), { $eq: device[at] ?? null }]),
      ),
    );
    return each.length === 1 ? each[0] : { $or: each };
  }

  /**
   * The first devices whose names hold some text, in any case. Any that has just that name is first.
   * @param {string} text @returns {Promise<Device[]>}
   */
  async devices(text) {
    const _id = Object.fromEntries(this.deviceFields.map((name, at) => [`d${at}`, `$${name}`]));
    const keys = Object.keys(_id);
    const words = keys.flatMap((key) => {
      return [" · ", { $convert: { input: `$_id.${key}`, to: "string", onError: "", onNull: "" } }];
    });
    const name = { $concat: words.slice(1) };
    const escaped = text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
    /** @param {string} regex */
    const fits = (regex) => ({
      $regexMatch: { input: name, regex: { $literal: regex }, options: "i" },
    });
    const search = [
      { $match: { $expr: fits(escaped) } },
      { $set: { isExact: { $eq: [name, { $literal: text }] }, isWhole: fits(`^${escaped}$`) } },
      { $sort: { isExact: -1, isWhole: -1, _id: 1 } },
    ];
    const stages = [{ $group: { _id } }, ...(text ? search : []), { $limit: LISTED_DEVICES }];
    const rows = await query(this.name, stages, this.signal, "canonical");
    return rows.map((row) => keys.map((key) => row._id[key]));
  }

  /** Every field that has ever held a number, but for the device's. */
  async numericFields() {
    const taken = ["_id", this.timeField, ...this.deviceFields];
    const all = await fields(this.name, this.signal);
    return all.filter((field) => field.hasNumbers && !taken.includes(fieldName(field)));
  }

  /**
   * The first field that these devices measure, and that varies if any does.
   * @param {Device[]} devices @param {Field[]} all @returns {Promise<Field | undefined>}
   */
  async usefulField(devices, all) {
    const isLabel = (/** @type {Field} */ field) =>
      Number(LABEL.test(fieldName(field)) || LABEL.test(fieldName(field).toLowerCase()));
    const tried = all.toSorted((a, b) => isLabel(a) - isLabel(b)).slice(0, TRIED_FIELDS);
    const extremes = tried.flatMap((field, at) => [
      [`min${at}`, { $min: valueOf(field) }],
      [`max${at}`, { $max: valueOf(field) }],
    ]);
    const $group = { _id: null, ...Object.fromEntries(extremes) };
    const [row = {}] = await query(
      this.name,
      [{ $match: this.of(devices) }, { $group }],
      this.signal,
    );
    const varying = tried.find((_, at) => row[`min${at}`] !== row[`max${at}`]);
    return varying ?? tried.find((_, at) => row[`min${at}`] != null) ?? tried[0];
  }

  /** From their first reading to their last. @param {Device[]} devices @returns {Promise<Period | null>} */
  async extent(devices) {
    const time = `$${this.timeField}`;
    const $group = { _id: null, first: { $min: time }, last: { $max: time } };
    const [row] = await query(this.name, [{ $match: this.of(devices) }, { $group }], this.signal);
    return row ? { from: Date.parse(row.first), to: Date.parse(row.last) + 1 } : null;
  }

  /** Newest first, in canonical Extended JSON. @param {Device} device @param {number} $limit */
  latest(device, $limit) {
    const stages = [{ $match: this.of([device]) }, { $sort: { [this.timeField]: -1 } }, { $limit }];
    return query(this.name, stages, this.signal, "canonical");
  }
}
