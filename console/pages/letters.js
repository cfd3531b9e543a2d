// Messages that could not be stored, and why.

import { collections, query, repeat } from "../api.js";
import { chooseCollection } from "../choice.js";
import { box, card, empty, heading, link, outlet, span, table, unlessUnknown } from "../dom.js";
import { bytes, count, counted } from "../format.js";
import { deadLetters } from "../status.js";
import { time } from "../zone.js";

const LEAD =
  "What could not be stored is kept. Once the cause is mended, `sonde rejected replay` stores it.";
const LISTED = 100;
const LATEST = [
  { $project: { topic: 1, partition: 1, offset: 1, reason: 1, preview: 1, length: 1 } },
  { $sort: { "_id.timestamp": -1, offset: -1 } },
  { $limit: LISTED },
];

/** @param {Visit} visit */
export function letters(visit) {
  const { root, parameters, signal } = visit;
  root.append(heading("Dead letters", LEAD));
  const page = outlet(root);

  async function refresh() {
    const all = deadLetters(await collections(signal));
    const filled = all.filter((it) => it.tally.documents > 0 || it.uncounted);
    if (!parameters.has("collection") && filled.length !== 1) {
      return page.show(
        box("card", filled.length > 0 ? totals(filled) : empty("There are no dead letters.")),
      );
    }
    const names = all.map((it) => it.collection.name);
    const collection =
      chooseCollection("letters", visit, names, (it) => it === filled[0].collection.name) ?? "";
    const [rows, [{ total } = { total: 0 }]] = await Promise.all([
      query(collection, LATEST, signal),
      query(collection, [{ $count: "total" }], signal),
    ]);
    const more = total > LISTED ? `These are the latest ${LISTED}. Query them all` : "Query them";
    const title = `${counted(total, "dead letter")} in ${collection}`;
    page.show(card(title, link("query", { collection }, more), rows.length > 0 && list(rows)));
  }

  repeat(5000, signal, refresh, page.fail);
}

/** @param {CollectionStatus[]} all */
function totals(all) {
  return table(all, [
    [
      "Collection",
      ({ collection: { name } }) => link("letters", { collection: name }, name),
      "strong",
    ],
    ["Dead letters", (it) => unlessUnknown(it, count(it.tally.documents)), "number"],
  ]);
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
    ["Sent", sent, "muted"],
    ["Origin", origin],
    ["Reason", (row) => String(row.reason ?? "–"), "prose"],
    ["Message", message, "prose"],
  ]);
}
