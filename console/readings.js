// The chart's questions, as pipelines on any readings collection.

import { Failure, query } from "./api.js";
import { DAY, HOUR, MINUTE, SECOND, plain, sum } from "./format.js";

/** @typedef {unknown[]} Device a value for each device field, in canonical Extended JSON */
/** @typedef {string[]} Field the names that lead to it, which may hold dots */
/** @typedef {{ from: number, to: number }} Period */
/** @typedef {[time: number, mean: number, min: number, max: number, readings: number]} Point */
/** @typedef {{ step: number, lines: Point[][], hasExpired: boolean }} Trace a step of 0 is raw */

export const BUCKET = 5 * MINUTE;
export const LISTED_DEVICES = 50;
const MOST_POINTS = 400;
const MOST_RAW = 1000;
/** From this length, 5-minute summaries give enough points to draw. */
const SUMMARISED = 6 * HOUR;
const STEPS = [
  ...[1, 10, 100, SECOND, 5 * SECOND, 15 * SECOND, MINUTE],
  ...[BUCKET, 15 * MINUTE, 30 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY],
];

/** @param {Device} device */
export const deviceName = (device) => device.map(plain).join(" · ");

/** @param {number} millis */
const date = (millis) => ({ $date: { $numberLong: String(millis) } });

/** @param {unknown} value */
const number = (value) => (value === null || value === "" ? NaN : Number(value));

/** @param {Field} field */
function valueOf(field) {
  if (field.every((name) => /^[^.$][^.]*$/.test(name))) return `$${field.join(".")}`;
  /** @type {unknown} */
  let input = "$$CURRENT";
  for (const name of field) input = { $getField: { field: { $literal: name }, input } };
  return input;
}

/** @param {Row} document @returns {Field[]} */
function numericFields(document) {
  return Object.entries(document).flatMap(([name, value]) => {
    if (value === null || typeof value !== "object" || Array.isArray(value)) return [];
    const [key = ""] = Object.keys(value);
    if (key.startsWith("$")) return key.startsWith("$number") ? [[name]] : [];
    return numericFields(value).map((rest) => [name, ...rest]);
  });
}

export class Readings {
  /** @param {Collection} collection @param {AbortSignal} signal */
  constructor({ name, options }, signal) {
    this.name = name;
    this.deviceFields = options.deviceFields;
    this.timeField = options.timeField;
    this.signal = signal;
  }

  /** @param {Device} device */
  #is(device) {
    return Object.fromEntries(
      this.deviceFields.map((name, at) => [name, { $eq: device[at] ?? null }]),
    );
  }

  /** The first devices whose names hold some text. @param {string} text @returns {Promise<Device[]>} */
  async devices(text) {
    const _id = Object.fromEntries(this.deviceFields.map((name, at) => [`d${at}`, `$${name}`]));
    const keys = Object.keys(_id);
    const words = keys.flatMap((key) => {
      return [" · ", { $convert: { input: `$_id.${key}`, to: "string", onError: "", onNull: "" } }];
    });
    const place = {
      $indexOfCP: [{ $toLower: { $concat: words.slice(1) } }, { $toLower: { $literal: text } }],
    };
    const search = text ? [{ $match: { $expr: { $gte: [place, 0] } } }] : [];
    const stages = [{ $group: { _id } }, ...search, { $limit: LISTED_DEVICES }];
    const rows = await query(this.name, stages, this.signal, "canonical");
    return rows.map((row) => keys.map((key) => row._id[key]));
  }

  /** The numeric fields of their latest readings. @param {Device[]} devices @returns {Promise<Field[]>} */
  async fields(devices) {
    const latest = devices.map(async (device) => {
      const $match = this.#is(device);
      const stages = [{ $match }, { $sort: { [this.timeField]: -1 } }, { $limit: 50 }];
      const rows = await query(this.name, stages, this.signal, "canonical");
      if (rows.length > 0) return rows.flatMap(numericFields);
      // Only its summaries may be left.
      const buckets = await query(
        `${this.name}.buckets`,
        [{ $match }, { $limit: 1 }],
        this.signal,
        "canonical",
      );
      const sums = buckets.flatMap(numericFields).filter((field) => field.at(-1) === "sum");
      return sums.map((field) => field.slice(0, -1));
    });
    const found = (await Promise.all(latest)).flat();
    const distinct = new Map(found.map((field) => [JSON.stringify(field), field]));
    const taken = ["_id", this.timeField, ...this.deviceFields];
    return [...distinct.values()].filter((field) => !taken.includes(field.join(".")));
  }

  /** From their first reading to their last. @param {Device[]} devices @returns {Promise<Period | null>} */
  async extent(devices) {
    const time = `$${this.timeField}`;
    const $match = { $or: devices.map((device) => this.#is(device)) };
    const $group = { _id: null, first: { $min: time }, last: { $max: time } };
    const [row] = await query(this.name, [{ $match }, { $group }], this.signal);
    return row ? { from: Date.parse(row.first), to: Date.parse(row.last) + 1 } : null;
  }

  /**
   * The finest lines that are cheap to draw: summaries, and raw readings once they are few.
   * @param {Device[]} devices @param {Field} field @param {Period} period
   * @param {number} first the time of the first reading, before which they may have expired
   * @returns {Promise<Trace>}
   */
  async trace(devices, field, period, first) {
    const length = period.to - period.from;
    const fits = STEPS.find((step) => length / step <= MOST_POINTS);
    const finest = fits ?? Math.ceil(length / MOST_POINTS / DAY) * DAY;
    const step = length >= SUMMARISED ? Math.max(finest, BUCKET) : finest;
    const earliest = Math.floor(first / HOUR) * HOUR;
    /** Whole steps, so that no ragged edge needs raw readings. @param {number} step */
    const draw = async (step, unit = step) => {
      const from = Math.max(Math.floor(period.from / unit) * unit, earliest);
      const whole = { from, to: Math.ceil(period.to / unit) * unit };
      const lines = devices.map((device) => this.#line(device, field, whole, step));
      return { step, lines: await Promise.all(lines) };
    };
    /** @param {unknown} error */
    const unlessExpired = (error) => (Failure.of(error).hasExpired ? null : Promise.reject(error));
    const fine = await draw(step).catch(unlessExpired);
    const areFew = fine?.lines.every((line) => sum(line, (point) => point[4]) <= MOST_RAW);
    const listed = areFew ? await draw(0, step) : null;
    // A list has only the readings that remain, and the summaries count the expired ones too.
    const isWhole = listed?.lines.every((line, at) => {
      return line.length >= sum(fine?.lines[at] ?? [], (point) => point[4]);
    });
    /** @param {Point[]} line */
    const inView = (line) => line.filter(([time]) => time >= period.from && time < period.to);
    const raw = listed && isWhole ? { step: 0, lines: listed.lines.map(inView) } : null;
    const best = raw ?? fine ?? (await draw(Math.max(step, BUCKET)));
    // Readings without the field count above, since drawing raw ones would fetch them all.
    const lines = best.lines.map((line) => line.filter((point) => Number.isFinite(point[1])));
    return { step: best.step, lines, hasExpired: !raw && (!fine || !!areFew) };
  }

  /**
   * @param {Device} device @param {Field} field @param {Period} period @param {number} step
   * @returns {Promise<Point[]>}
   */
  async #line(device, field, { from, to }, step) {
    const [time, value] = [`$${this.timeField}`, valueOf(field)];
    const $match = { ...this.#is(device), [this.timeField]: { $gte: date(from), $lt: date(to) } };
    const millis = { $toLong: time };
    // $dateTrunc counts from the year 2000, and the period's steps from 1970.
    const start = { $floor: { $divide: [millis, step] } };
    const rest = step
      ? [
          {
            $group: {
              _id: start,
              mean: { $avg: value },
              min: { $min: value },
              max: { $max: value },
              n: { $sum: 1 },
            },
          },
        ]
      : [
          { $sort: { [this.timeField]: 1 } },
          { $project: { _id: millis, mean: { $avg: [value] } } },
        ];
    const rows = await query(this.name, [{ $match }, ...rest], this.signal);
    return rows.map(({ _id, mean, min = mean, max = mean, n = 1 }) => {
      // A field that is sometimes text has that as its maximum.
      const [least, most] = [min, max].map((end) =>
        Number.isFinite(number(end)) ? number(end) : number(mean),
      );
      return [step ? _id * step : _id, number(mean), least, most, n];
    });
  }
}
