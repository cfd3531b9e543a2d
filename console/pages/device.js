// One device: its latest values, when it was last heard, and its alerts.

import { Failure, collections, repeat, report } from "../api.js";
import { listIn } from "../choice.js";
import { box, card, empty, figure, heading, link, outlet, table } from "../dom.js";
import { episodes } from "../episodes.js";
import { age, plain } from "../format.js";
import { Readings, deviceName, fieldName } from "../readings.js";
import { cell, flatten } from "../results.js";
import { time } from "../zone.js";

/** @import { Device, Period } from "../readings.js" */

/** A device may send each field in a reading of its own. */
const SEARCHED = 200;

/** @param {Visit} visit */
export function device({ root, parameters, signal }) {
  const name = parameters.get("collection") ?? "";
  const device = listIn(parameters.get("device"));
  root.append(heading(deviceName(device), `A device of ${name}.`));
  const page = outlet(root);

  async function refresh() {
    const { collection } =
      (await collections(signal)).find((it) => it.collection.name === name) ?? {};
    if (!collection || collection.options.plain)
      throw new Failure(`There is no collection of readings named ${name}.`);
    const readings = new Readings(collection, signal);
    /** @type {[Period | null, Row[], Field[], AlertStatus[]]} */
    const [extent, latest, numeric, alerts] = await Promise.all([
      readings.extent([device]),
      readings.latest(device, SEARCHED),
      readings.numericFields(),
      report("alerts", signal),
    ]);
    if (!extent) return page.show(box("card", empty(`${name} has no readings of this device.`)));
    const isWatched = alerts.some((it) => it.from === name);
    page.show(
      box("card", heard(extent)),
      card(
        "Latest values",
        `In its last ${SEARCHED} readings`,
        values(readings, device, latest, numeric),
      ),
      card(
        "Alerts",
        null,
        isWatched ? await episodes(readings, device) : empty("No alert watches this collection."),
      ),
    );
  }

  repeat(5000, signal, refresh, page.fail);
}

/** @param {Period} extent */
function heard({ from, to }) {
  const [last, now] = [to - 1, Date.now()];
  const ago = last > now ? `in ${age(last - now)}` : `${age(now - last)} ago`;
  return box("figures", figure("Last heard", ago, time(last)), figure("First heard", time(from)));
}

/** @param {Readings} readings @param {Device} device @param {Row[]} newestFirst @param {Field[]} numeric */
function values({ name: collection, timeField, deviceFields }, device, newestFirst, numeric) {
  if (newestFirst.length === 0) return empty("Its raw readings have expired.");
  /** @type {Map<string, { value: unknown, at: unknown }>} */
  const latest = new Map();
  for (const cells of newestFirst.map((row) => new Map(flatten(row)))) {
    for (const [name, value] of cells) {
      if (value !== null && !latest.has(name))
        latest.set(name, { value, at: cells.get(timeField) });
    }
  }
  [timeField, ...deviceFields].forEach((name) => latest.delete(name));
  /** @param {string} name */
  const charted = (name) => {
    const field = numeric.find((it) => fieldName(it) === name);
    if (!field) return name;
    return link(
      "chart",
      { collection, devices: JSON.stringify([device]), field: JSON.stringify(field.path) },
      name,
    );
  };
  return table(
    [...latest],
    [
      ["Field", ([name]) => charted(name), "strong"],
      ["Value", ([, { value }]) => cell(value)],
      ["At", ([, { at }]) => plain(at), "muted"],
    ],
  );
}
