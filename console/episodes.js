// The episodes of a collection's alerts.

import { query } from "./api.js";
import { badge, empty, link, table } from "./dom.js";
import { plain } from "./format.js";
import { deviceName } from "./readings.js";

/** @import { Device, Readings } from "./readings.js" */

export const LISTED_EPISODES = 100;
/** @type {Record<string, "bad" | "good">} */
const TONES = { firing: "bad", resolved: "good" };

/**
 * The latest, of one device or of all, with those that are firing first.
 * @param {Readings} readings whose collection has an alert @param {Device} [only]
 */
export async function episodes(readings, only) {
  const { name: collection, deviceFields, signal } = readings;
  /** @param {string} field */
  const path = (field) => (deviceFields.length > 1 ? `device.${field}` : "device");
  const device = deviceFields.map((field) => `$${path(field)}`);
  const stages = [
    { $match: only ? readings.of([only], path) : {} },
    {
      $project: {
        alert: 1,
        state: 1,
        since: 1,
        until: 1,
        device,
        isFiring: { $eq: ["$state", "firing"] },
      },
    },
    { $sort: { isFiring: -1, since: -1 } },
    { $limit: LISTED_EPISODES },
  ];
  const rows = await query(`${collection}.alerts`, stages, signal, "canonical");
  if (rows.length === 0) return empty("No alert has fired.");
  return table(rows, [
    ["State", (it) => badge(it.state, TONES[it.state] ?? "calm")],
    ["Alert", (it) => it.alert, "strong"],
    [
      "Device",
      (it) =>
        link("device", { collection, device: JSON.stringify(it.device) }, deviceName(it.device)),
    ],
    ["Since", (it) => plain(it.since)],
    ["Until", (it) => (it.until ? plain(it.until) : "–")],
  ]);
}
