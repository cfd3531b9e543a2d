// Alerts, and the episodes that they have found.

import { collections, repeat, report } from "../api.js";
import { badge, box, card, empty, heading, link, notice, outlet, span, table } from "../dom.js";
import { LISTED_EPISODES, episodes } from "../episodes.js";
import { count, duration } from "../format.js";
import { Readings } from "../readings.js";

/** @param {Visit} visit */
export function alerts({ root, signal }) {
  root.append(
    heading("Alerts", "Each watches for readings past a threshold, or for silent devices."),
  );
  const page = outlet(root);

  async function refresh() {
    /** @type {[AlertStatus[], CollectionStatus[]]} */
    const [alerts, all] = await Promise.all([report("alerts", signal), collections(signal)]);
    if (alerts.length === 0) {
      const command = "sonde alert create silent --from plant.readings --silent 15m";
      return page.show(box("card", empty("There are no alerts.", command)));
    }
    const faults = alerts.flatMap(({ name, lastError, webhookError }) => [
      lastError && notice(`${name} is not being evaluated: ${lastError}`),
      webhookError && notice(`The webhook of ${name} fails: ${webhookError}`),
    ]);
    const watched = all.filter(({ collection }) =>
      alerts.some((it) => it.from === collection.name),
    );
    const cards = watched.map(async ({ collection }) => {
      const found = await episodes(new Readings(collection, signal));
      const more = link(
        "query",
        { collection: `${collection.name}.alerts` },
        `At most ${LISTED_EPISODES}. Query them all`,
      );
      return card(`Episodes in ${collection.name}`, more, found);
    });
    page.show(box("stack", faults), box("card", list(alerts)), await Promise.all(cards));
  }

  repeat(3000, signal, refresh, page.fail);
}

/** @param {AlertStatus[]} alerts */
function list(alerts) {
  /** @param {AlertStatus} alert */
  const state = ({ lastError, firing, current }) => {
    if (lastError) return badge("failing", "bad");
    if (firing > 0) return badge(`${count(firing)} firing`, "bad");
    return current ? badge("quiet", "good") : badge("catching up", "warn");
  };
  /** @param {AlertStatus} alert */
  const rule = ({ whenJson, forMillis, silentMillis }) => {
    if (silentMillis) return `Silent for ${duration(silentMillis)}`;
    return [span("code", whenJson), !!forMillis && ` for ${duration(forMillis)}`];
  };
  return table(alerts, [
    ["Alert", (it) => it.name, "strong"],
    ["State", state],
    ["Collection", (it) => link("chart", { collection: it.from }, it.from)],
    ["Rule", rule],
    ["Webhook", (it) => it.webhook ?? "–", "muted"],
  ]);
}
