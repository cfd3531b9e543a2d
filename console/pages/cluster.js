// Nodes, shards, and which node plays which role for each.

import {
  badge,
  box,
  card,
  heading,
  meter,
  notice,
  outlet,
  span,
  table,
  unlessUnknown,
} from "../dom.js";
import { bytes, count, counted, rate } from "../format.js";
import { watch } from "../status.js";

/** @type {Record<string, "good" | "calm" | "warn">} */
const TONES = { primary: "good", secondary: "calm", learner: "warn" };

/** @param {Visit} visit */
export function cluster({ root, signal }) {
  root.append(heading("Cluster", "Each shard is a Raft group, and so is the catalog."));
  const page = outlet(root);
  watch(
    signal,
    (status) => {
      page.show(
        box(
          "stack",
          status.warnings.map((text) => notice(text, "warn")),
        ),
        card("Nodes", `Cluster ${status.clusterId}`, nodes(status.nodes)),
        card("Roles", `Up to ${counted(status.replicas, "replica")} each`, roles(status)),
        card("Shards", null, shards(status.shards)),
      );
    },
    page.fail,
  );
}

/** @param {NodeStatus[]} nodes */
function nodes(nodes) {
  return table(nodes, [
    ["Node", (it) => it.address, "strong"],
    [
      "State",
      (it) => [
        it.up ? badge("up", "good") : badge("down", "bad"),
        it.leaving && badge("leaving", "warn"),
      ],
    ],
    ["Zone", (it) => it.zone ?? "–"],
    ["Version", (it) => it.version || "–"],
    ["Replicas", (it) => count(it.replicas), "number"],
    ["Primaries", (it) => count(it.primaries), "number"],
  ]);
}

/** A row for each group, and a column for each node. @param {Status} status */
function roles({ catalog, shards, nodes }) {
  const groups = [
    { name: "Catalog", set: catalog },
    ...shards.map((it) => ({ name: `Shard ${it.id}`, set: it.replicaSet })),
  ];
  /** @typedef {typeof groups[0]} Group */
  /** @type {[string, (group: Group) => (Node | false)[]][]} */
  const columns = nodes.map(({ address }) => [
    address,
    ({ set }) => {
      const member = set.replicas.find((it) => it.address === address);
      if (!member) return [];
      const { role, lag, error } = member;
      return [
        badge(role, TONES[role] ?? "bad"),
        !!lag && span("muted", `${count(lag)} behind`),
        !!error && box("fault", error),
      ];
    },
  ]);
  return table(groups, [
    [
      "Group",
      ({ name, set }) => [name, set.primary === null && badge("no primary", "bad")],
      "strong",
    ],
    ...columns,
    ["Term", ({ set }) => count(set.term), "number"],
  ]);
}

/** @param {ShardStatus[]} shards */
function shards(shards) {
  const largest = Math.max(...shards.map((it) => it.tally.bytes));
  const hottest = Math.max(...shards.map((it) => it.writes));
  return table(shards, [
    [
      "Shard",
      (it) => [
        `Shard ${it.id}`,
        it.draining && badge("draining", "warn"),
        it.uncounted && box("fault", it.uncounted),
      ],
      "strong",
    ],
    ["Zone", (it) => it.zone ?? "–"],
    ["Chunks", (it) => count(it.chunks), "number"],
    ["Readings", (it) => unlessUnknown(it, count(it.tally.readings)), "number"],
    ["Documents", (it) => unlessUnknown(it, count(it.tally.documents)), "number"],
    [
      "Size",
      (it) => unlessUnknown(it, meter(bytes(it.tally.bytes), it.tally.bytes / largest)),
      "number",
    ],
    [
      "Writes a second",
      (it) => unlessUnknown(it, meter(rate(it.writes), it.writes / hottest)),
      "number",
    ],
  ]);
}
