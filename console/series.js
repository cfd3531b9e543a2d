// One field of some devices over time, as fine as is cheap to draw.

import { Failure, query } from "./api.js";
import { DAY, HOUR, MINUTE, SECOND, sum } from "./format.js";
import { date, valueOf } from "./readings.js";
import { zone } from "./zone.js";

/** @import { Device, Period, Readings } from "./readings.js" */
/** @typedef {[time: number, value: number, min: number, max: number, readings: number, start: number]} Point */
/**
 * @typedef {object} Trace
 * @property {Period} period what the points are of, which may be wider than was asked for
 * @property {number} step 0 for raw readings
 * @property {Point[][]} lines
 * @property {object[]} stages a pipeline that gives the same for all the devices
 * @property {boolean} hasExpired
 */

export const BUCKET = 5 * MINUTE;
const MOST_POINTS = 400;
const MOST_INCREASES = 100;
const MOST_RAW = 1000;
/** From this length, 5-minute summaries give enough points to draw. */
const SUMMARISED = 6 * HOUR;
const STEPS = [
  ...[1, 10, 100, SECOND, 5 * SECOND, 15 * SECOND, MINUTE],
  ...[BUCKET, 15 * MINUTE, 30 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY],
];
const [BELOW_ALL, ABOVE_ALL] = ["-Infinity", "Infinity"].map(($numberDouble) => ({
  $numberDouble,
}));

/** @param {Period} period @param {number} most points */
function stepFor({ from, to }, most) {
  return (
    STEPS.find((step) => (to - from) / step <= most) ?? Math.ceil((to - from) / most / DAY) * DAY
  );
}

/** As `$dateTrunc` takes it. @param {number} step */
function every(step) {
  const units = Object.entries({ day: DAY, hour: HOUR, minute: MINUTE, second: SECOND });
  const [unit, length] = units.find((it) => step % it[1] === 0) ?? ["millisecond", 1];
  return { unit, binSize: step / length };
}

/** @param {Period} period @returns {Period} */
const wholeBuckets = ({ from, to }) => ({
  from: Math.floor(from / BUCKET) * BUCKET,
  to: Math.ceil(to / BUCKET) * BUCKET,
});

/** A decimal comes as text. @param {unknown} value */
const number = (value) => (value === null || value === "" ? NaN : Number(value));

/** @param {unknown} error */
const unlessExpired = (error) => (Failure.of(error).hasExpired ? null : Promise.reject(error));

export class Series {
  /** @param {Readings} readings @param {Device[]} devices @param {Field} field */
  constructor(readings, devices, field) {
    this.readings = readings;
    this.devices = devices;
    this.field = field;
    this.value = valueOf(field);
    this.time = `$${readings.timeField}`;
    const { deviceFields } = readings;
    /** The device's columns in a result. */
    this.device = Object.fromEntries(
      deviceFields.map((name, at) => [
        deviceFields.length > 1 ? `device${at + 1}` : "device",
        `$${name}`,
      ]),
    );
  }

  /** From the first bucket that has the field to the last. @returns {Promise<Period | null>} */
  async extent() {
    const all = await this.readings.extent(this.devices);
    if (!all) return null;
    /** @param {Period} period @param {number} step */
    const within = async (period, step) => {
      const ends = { $group: { _id: null, first: { $min: "$first" }, last: { $max: "$last" } } };
      const [row] = await this.#query([...this.#summarise(this.devices, period, step), ends]);
      return row ? { from: Date.parse(row.first), to: Date.parse(row.last) + 1 } : null;
    };
    const rough = await within(wholeBuckets(all), DAY).catch(
      async (error) => (await unlessExpired(error)) ?? all,
    );
    if (!rough) return null;
    const lastDays = wholeBuckets({ from: Math.max(rough.from, rough.to - 2 * DAY), to: rough.to });
    const end = await within(lastDays, BUCKET).catch(unlessExpired);
    return { from: rough.from, to: (end ?? rough).to };
  }

  /**
   * Means and ranges from summaries, and raw readings once they are few.
   * @param {Period} period @param {number} first the time of the first reading
   * @returns {Promise<Trace>}
   */
  async values(period, first) {
    const finest = stepFor(period, MOST_POINTS);
    const step = period.to - period.from >= SUMMARISED ? Math.max(finest, BUCKET) : finest;
    /** @param {Period} period @param {number} step */
    const trace = (period, step) => {
      // Before the first reading, even summaries may have expired.
      const read = {
        from: Math.max(period.from, Math.floor(first / BUCKET) * BUCKET),
        to: period.to,
      };
      return this.#trace(period, step, (devices) =>
        step ? this.#summarise(devices, read, step) : this.#list(devices, read),
      );
    };
    const exact = await trace(period, step).catch(unlessExpired);
    if (!exact) {
      // Without raw readings, no bucket can be cut.
      const whole = await trace(wholeBuckets(period), Math.max(step, BUCKET)).catch(unlessExpired);
      return {
        ...(whole ?? (await this.#unfiltered(wholeBuckets(period), first))),
        hasExpired: true,
      };
    }
    const counts = exact.lines.map((line) => sum(line, (point) => point[4]));
    if (counts.some((count) => count > MOST_RAW)) return exact;
    // A list has only the readings that remain, and the summaries count the expired ones too.
    const raw = await trace(period, 0);
    return raw.lines.every((line, at) => line.length >= counts[at])
      ? raw
      : { ...exact, hasExpired: true };
  }

  /**
   * A summary that has both numbers and text knows their mean, but not their count or extremes.
   * @param {Period} period @param {number} first @returns {Promise<Trace>}
   */
  async #unfiltered(period, first) {
    const all = new Series(this.readings, this.devices, { ...this.field, hasOthers: false });
    const step = Math.max(stepFor(period, MOST_POINTS), BUCKET);
    const read = {
      from: Math.max(period.from, Math.floor(first / BUCKET) * BUCKET),
      to: period.to,
    };
    const trace = await all.#trace(period, step, (devices) => all.#summarise(devices, read, step));
    for (const point of trace.lines.flat()) {
      if (!point.every(Number.isFinite)) point[4] = NaN;
    }
    return trace;
  }

  /** How much a counter rose in each whole interval. @param {Period} period @returns {Promise<Trace>} */
  async increases(period) {
    const step = Math.max(stepFor(period, MOST_INCREASES), BUCKET);
    const output = { increase: { $increase: this.value } };
    const $resample = {
      every: every(step),
      timezone: zone,
      from: date(period.from),
      to: date(period.to),
      output,
    };
    const trace = await this.#trace(period, step, (devices) => [
      { $match: this.readings.of(devices) },
      ...this.#onlyNumbers(),
      { $resample },
      { $match: { increase: { $ne: null } } },
      { $project: { _id: 0, ...this.device, time: this.time, increase: 1 } },
    ]);
    const starts = trace.lines.flat().map((point) => point[5]);
    const to = Math.max(period.to, ...starts.map((start) => start + step));
    return { ...trace, period: { from: Math.min(period.from, ...starts), to } };
  }

  /** @param {object[]} stages */
  #query(stages) {
    return query(this.readings.name, stages, this.readings.signal);
  }

  /** @param {Period} period @param {number} step @param {(devices: Device[]) => object[]} stagesOf @returns {Promise<Trace>} */
  async #trace(period, step, stagesOf) {
    /** A step's point is amid its readings, so a lone one is where it was. @param {Row} row @returns {Point} */
    const point = ({
      time,
      increase,
      mean,
      value = mean ?? increase,
      min = value,
      max = value,
      readings = 1,
      first,
      last,
    }) => {
      const start = Date.parse(time);
      const place = first ? (Date.parse(first) + Date.parse(last)) / 2 : start + step / 2;
      return [place, number(value), number(min), number(max), readings, start];
    };
    const lines = this.devices.map(async (device) =>
      (await this.#query(stagesOf([device]))).map(point),
    );
    return {
      period,
      step,
      lines: await Promise.all(lines),
      stages: stagesOf(this.devices),
      hasExpired: false,
    };
  }

  /** Leaves out the readings whose value is no finite number. */
  #onlyNumbers() {
    const { value, field } = this;
    // Only the first form can be answered from summaries.
    const $match =
      typeof value === "string"
        ? { [value.slice(1)]: { $gt: BELOW_ALL, $lt: ABOVE_ALL, $not: { $type: "array" } } }
        : { $expr: { $and: [{ $gt: [value, BELOW_ALL] }, { $lt: [value, ABOVE_ALL] }] } };
    return field.hasOthers ? [{ $match }] : [];
  }

  /** @param {Device[]} devices @param {Period} period */
  #match(devices, { from, to }) {
    const times = { [this.readings.timeField]: { $gte: date(from), $lt: date(to) } };
    return [{ $match: { ...this.readings.of(devices), ...times } }, ...this.#onlyNumbers()];
  }

  /** @param {Device[]} devices @param {Period} period */
  #list(devices, period) {
    return [
      ...this.#match(devices, period),
      { $project: { _id: 0, ...this.device, time: this.time, value: this.value } },
      { $match: { value: { $ne: null } } },
      { $sort: { time: 1 } },
    ];
  }

  /** @param {Device[]} devices @param {Period} period @param {number} step */
  #summarise(devices, period, step) {
    const { value, time } = this;
    const _id = {
      ...this.device,
      time: { $dateTrunc: { date: time, ...every(step), timezone: zone } },
    };
    const figures = {
      mean: { $avg: value },
      min: { $min: value },
      max: { $max: value },
      readings: { $sum: { $cond: [{ $gt: [value, null] }, 1, 0] } },
      first: { $min: time },
      last: { $max: time },
    };
    const columns = [
      ...Object.keys(_id).map((name) => [name, `$_id.${name}`]),
      ...Object.keys(figures).map((name) => [name, `$${name}`]),
    ];
    return [
      ...this.#match(devices, period),
      { $group: { _id, ...figures } },
      { $match: { readings: { $gt: 0 } } },
      { $project: { _id: 0, ...Object.fromEntries(columns) } },
      { $sort: { time: 1 } },
    ];
  }
}
