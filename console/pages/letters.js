// Messages that could not be stored, and why.

import { collections, query, repeat } from "../api.js";
import {
  address,
  box,
  card,
  collectionPicker,
  empty,
  heading,
  link,
  outlet,
  span,
  table,
} from "../dom.js";
import { bytes, counted, time } from "../format.js";

const LEAD =
  "What could not be stored is kept. Once the cause is mended, `sonde rejected replay` stores it.";
const LISTED = 100;
const LATEST = [
  { $project: { topic: 1, partition: 1, offset: 1, reason: 1, preview: 1, length: 1 } },
  { $sort: { "_id.timestamp": -1, offset: -1 } },
  { $limit: LISTED },
];

/** @param {Visit} visit */
export function letters({ root, parameters, signal }) {
  root.append(heading("Dead letters", LEAD));
  const page = outlet(root);
  let shown = "";
  repeat(
    5000,
    signal,
    async () => {
      const all = (await collections(signal)).filter(
        (it) => it.collection.name.endsWith(".rejected") && it.tally.documents > 0,
      );
      const chosen =
        all.find((it) => it.collection.name === parameters.get("collection")) ?? all.at(0);
      if (!chosen) return page.show(box("card", empty("There are no dead letters.")));
      const [collection, total] = [chosen.collection.name, chosen.tally.documents];
      const names = all.map((it) => it.collection.name);
      // A sort reads them all, so it waits for a change.
      const state = JSON.stringify([names, collection, total]);
      if (state === shown) return page.recover();
      const rows = await query(collection, LATEST, signal);
      shown = state;
      const picker = collectionPicker(names, collection, (collection) => {
        location.hash = address("letters", { collection });
      });
      if (!root.firstChild?.contains(document.activeElement))
        root.firstChild?.replaceWith(heading("Dead letters", LEAD, picker));
      const more = link(
        "pipeline",
        { collection },
        total > LISTED ? `These are the latest ${LISTED}. Query them all` : "Query them",
      );
      page.show(card(counted(total, "dead letter"), more, list(rows)));
    },
    page.fail,
  );
}

/** @param {Row[]} rows */
function list(rows) {
  /** @param {Row} row */
  const sent = ({ "_id.timestamp": sent }) => (sent == null ? "–" : time(new Date(sent).getTime()));
  /** @param {Row} row */
  const origin = ({ topic, partition, offset, ...rest }) => {
    if (topic != null)
      return [String(topic), box("muted", `partition ${partition}, offset ${offset}`)];
    // A migration's letter names a collection and a document.
    return Object.entries(rest).flatMap(([name, value]) =>
      name.startsWith("_id") ? [box("", String(value))] : [],
    );
  };
  /** @param {Row} row */
  const message = ({ preview, length }) => {
    return preview == null
      ? span("muted", `${bytes(Number(length) || 0)}, not text`)
      : span("code", String(preview));
  };
  return table(rows, [
    ["Sent, UTC", sent, "muted"],
    ["Origin", origin],
    ["Reason", (row) => String(row.reason ?? "–"), "prose"],
    ["Message", message, "prose"],
  ]);
}
