// Documents in canonical Extended JSON, as a table and as a chart.

import { box, empty, meter, span, table } from "./dom.js";
import { count, measure, plain } from "./format.js";
import { COLOURS, axes, line, plot, swatch, withGaps } from "./plot.js";
import uPlot from "./vendor/uPlot.esm.js";
import { instant } from "./zone.js";

/** @typedef {Map<string, any>} Cells a document's values, by their dotted names */

const MOST_COLUMNS = 100;
const MOST_BARS = 50;
const LONGEST_CELL = 500;
/** SQL's `date` and `timestamp` come as text. */
const LOCAL_TIME = /^\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d(\.\d+)?)?$/;

/** @param {any} value */
const typeOf = (value) => (value && typeof value === "object" ? Object.keys(value)[0] : undefined);

/** @param {any} value */
const isNumber = (value) => !!typeOf(value)?.startsWith("$number");

/** @param {Row} document @returns {[string, any][]} */
export function flatten(document, prefix = "") {
  return Object.entries(document).flatMap(([name, value]) => {
    const isNested = typeOf(value)?.startsWith("$") === false && !Array.isArray(value);
    return isNested ? flatten(value, `${prefix}${name}.`) : [[prefix + name, value]];
  });
}

/** A name that is taken gets an underscore. @param {Row} document @returns {Cells} */
function cellsOf(document) {
  const cells = new Map();
  for (let [name, value] of flatten(document)) {
    while (cells.has(name)) name += "_";
    cells.set(name, value);
  }
  return cells;
}

/** @param {Row[]} documents */
function columnsOf(documents) {
  const rows = documents.map(cellsOf);
  const names = [...new Set(rows.flatMap((row) => [...row.keys()]))];
  /** @param {(value: any) => boolean} is */
  const holdingOnly = (is) =>
    names.filter((name) => {
      const values = rows.map((row) => row.get(name)).filter((it) => it != null);
      return values.length > 0 && values.every(is);
    });
  return {
    rows,
    names,
    numbers: holdingOnly(isNumber),
    times: holdingOnly(
      (it) => typeOf(it) === "$date" || (typeof it === "string" && LOCAL_TIME.test(it)),
    ),
  };
}

/** @param {unknown} value */
export function cell(value) {
  if (value == null) return span("muted", value === null ? "null" : "");
  const text = plain(value);
  return text.length > LONGEST_CELL ? `${text.slice(0, LONGEST_CELL)}…` : text;
}

/** @param {Row[]} documents */
export function resultTable(documents) {
  const { rows, names, numbers } = columnsOf(documents);
  /** @type {[string, (row: Cells) => string | Node, string][]} */
  const columns = names.slice(0, MOST_COLUMNS).map((name) => {
    return [name, (row) => cell(row.get(name)), numbers.includes(name) ? "number" : ""];
  });
  const cut =
    names.length > MOST_COLUMNS && box("foot", `${MOST_COLUMNS} of ${count(names.length)} columns`);
  return box("rows", table(rows, columns), cut);
}

/**
 * Lines over the first column of times, one for each column of numbers and each value of the other
 * columns. With no times, or with one row for each key, bars of the first column of numbers.
 * @param {Row[]} documents @param {string[]} deviceFields @param {AbortSignal} signal
 */
export function resultChart(documents, deviceFields, signal) {
  const { rows, names, numbers, times } = columnsOf(documents);
  /** Such as a device's number, or the hour that rows are grouped by. @param {string} name */
  const isKey = (name) =>
    deviceFields.includes(name) ||
    /^_id/.test(name) ||
    (name === names[0] && names.length > 1 && numbers.length === names.length && rows.length > 1);
  const values = numbers.filter((name) => !isKey(name));
  if (values.length === 0) return empty("A chart needs a column of numbers.");
  const keys = names.filter((name) => !values.includes(name) && !times.includes(name));
  /** @param {Cells} row */
  const label = (row) => keys.map((key) => plain(row.get(key) ?? null));
  const hasRowForEachKey =
    keys.length > 0 && new Set(rows.map((row) => JSON.stringify(label(row)))).size === rows.length;
  if (times.length === 0 || hasRowForEachKey) return bars(rows, keys.join(" · "), label, values[0]);

  /** @type {Map<string, number[][]>} */
  const series = new Map();
  for (const row of rows.filter((row) => row.get(times[0]))) {
    for (const name of values) {
      const when = row.get(times[0]);
      const point = [
        when.$date ? Number(when.$date.$numberLong) : instant(when),
        numberIn(row, name),
      ];
      const title = [...label(row), name].join(" · ");
      if (point.every(Number.isFinite)) series.set(title, [...(series.get(title) ?? []), point]);
    }
  }
  return series.size > 0 ? lines(series, signal) : empty("No row has both a time and a number.");
}

/** @param {Cells} row @param {string} name */
const numberIn = (row, name) => Number(plain(row.get(name) ?? null));

/** @param {Cells[]} rows @param {string} title @param {(row: Cells) => string[]} label @param {string} name */
function bars(rows, title, label, name) {
  const numbers = rows.map((row) => numberIn(row, name)).filter(Number.isFinite);
  const [least, most] = [Math.min(0, ...numbers), Math.max(0, ...numbers)];
  /** @param {Cells} row */
  const bar = (row) =>
    meter(measure(numberIn(row, name)), (numberIn(row, name) - least) / (most - least));
  return box(
    "bars",
    table(rows.slice(0, MOST_BARS), [
      [title, (row) => label(row).join(" · ")],
      [name, bar, "number"],
    ]),
    rows.length > MOST_BARS && box("foot", `The first ${MOST_BARS} rows`),
  );
}

/** @param {Map<string, number[][]>} series @param {AbortSignal} signal */
function lines(series, signal) {
  const shown = [...series].slice(0, COLOURS);
  const gapped = shown.map(([, points]) => withGaps(points.toSorted((a, b) => a[0] - b[0])));
  const tables = gapped.map((points) => [0, 1].map((at) => points.map((point) => point[at])));
  const canvas = box("plot");
  const options = { series: [{}, ...gapped.map(line)], axes: axes(), cursor: { y: false } };
  plot(canvas, options, uPlot.join(/** @type {uPlot.AlignedData[]} */ (tables)), signal);
  const key = shown.map(([title], at) => span("", swatch(at), title));
  const cut =
    series.size > COLOURS && span("", `The first ${COLOURS} of ${count(series.size)} lines`);
  return box("", canvas, box("key foot", key, cut));
}
