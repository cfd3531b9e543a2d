// What is coming in, what is waiting, and what is stored.

import {
  badge,
  box,
  card,
  empty,
  figure,
  fill,
  heading,
  link,
  meter,
  notice,
  outlet,
  span,
  table,
  unlessUnknown,
} from "../dom.js";
import { bytes, count, counted, duration, rate, short, sum } from "../format.js";
import { colour, plot } from "../plot.js";
import { HISTORY_MILLIS, concerns, deadLetters, samples, watch, whyUncounted } from "../status.js";
import { dropZone } from "../upload.js";

/** @import { Sample } from "../status.js" */

/** @type {Record<string, "good" | "bad">} */
const TONES = { running: "good", waiting: "bad" };

/** @param {Visit} visit */
export function overview({ root, signal }) {
  root.append(
    heading("Overview", "What is arriving and what is stored. The lines show up to five minutes."),
  );
  const page = outlet(root);
  const [warnings, tiles, tables] = [box("stack"), box("tiles"), box("stack")];
  page.body.append(warnings, tiles, tables);
  const ingest = tile(tiles, 0, (sample) => sample.rate, signal);
  const lag = tile(tiles, 1, (sample) => sample.lag, signal);
  const rejections = tile(tiles, 3, (sample) => sample.rejected, signal);
  const stored = tiles.appendChild(box("card tile"));

  watch(
    signal,
    (status) => {
      const now = samples[samples.length - 1];
      const noLag = status.sources.some((it) => it.error)
        ? "a source has a fault"
        : "no Kafka source has reported";
      page.recover();
      fill(
        warnings,
        concerns(status).map((text) => notice(text, "warn")),
      );
      ingest(total("Ingest", rate(now.rate ?? 0), "readings a second", status.shards));
      lag(
        figure(
          "Lag",
          now.lag === null ? "–" : short(now.lag),
          now.lag === null ? noLag : "messages waiting in Kafka",
        ),
      );
      const letters = link("letters", {}, "dead letters kept");
      rejections(
        total("Rejected", short(now.rejected ?? 0), letters, deadLetters(status.collections)),
      );
      const size = sum(status.collections, (it) => it.tally.bytes);
      const up = status.nodes.filter((node) => node.up).length;
      fill(
        stored,
        total(
          "Stored",
          short(sum(status.collections, (it) => it.tally.readings)),
          `readings, in ${bytes(size)}`,
          status.collections,
        ),
        box(
          "foot",
          link(
            "cluster",
            {},
            `${up} of ${counted(status.nodes.length, "node")} up, ${counted(status.shards.length, "shard")}`,
          ),
        ),
      );
      fill(
        tables,
        card("Collections", null, collections(status.collections)),
        card("Sources", null, sources(status.sources)),
      );
    },
    page.fail,
  );
}

/**
 * A figure that sums some parts, and is unknown if one of them is.
 * @param {string} label @param {string} value @param {string | Node} note
 * @param {{ uncounted: string | null }[]} parts
 */
function total(label, value, note, parts) {
  const cause = whyUncounted(parts);
  return cause ? figure(label, "Unknown", cause) : figure(label, value, note);
}

/**
 * A figure above its recent history. It returns what updates both.
 * @param {HTMLElement} parent @param {number} hue
 * @param {(sample: Sample) => number | null} of @param {AbortSignal} signal
 */
function tile(parent, hue, of, signal) {
  const [words, history] = [box(""), box("spark")];
  parent.append(box("card tile", words, history));
  const drawn = plot(
    history,
    {
      series: [
        {},
        { stroke: colour(hue), fill: colour(hue, "22"), width: 1.5, points: { show: false } },
      ],
      axes: [{ show: false }, { show: false }],
      padding: [4, 0, 2, 0],
      cursor: { show: false },
      scales: {
        x: { range: (_, first, last) => [Math.max(first, last - HISTORY_MILLIS), last] },
        y: { range: (_, __, most) => [0, Math.max(most * 1.1, 1)] },
      },
    },
    [[], []],
    signal,
  );
  return (/** @type {Node} */ figure) => {
    fill(words, figure);
    drawn.setData([samples.map((it) => it.time), samples.map(of)]);
  };
}

/** @param {SourceStatus[]} sources */
function sources(sources) {
  const command =
    "sonde source add fleet --brokers localhost:9092 --topic readings --collection plant.readings";
  if (sources.length === 0) return empty("No source reads from Kafka or MQTT.", command);
  return table(sources, [
    ["Source", (it) => it.name, "strong"],
    ["State", (it) => badge(it.state, it.error ? "bad" : (TONES[it.state] ?? "calm"))],
    ["Topic", (it) => it.topic],
    ["Collection", (it) => link("query", { collection: it.collection }, it.collection)],
    ["Lag", (it) => (it.lag === null ? "–" : count(it.lag)), "number"],
    ["Stored", (it) => count(it.stored), "number"],
    [
      "Ever rejected",
      (it) =>
        it.rejected
          ? link("letters", { collection: `${it.collection}.rejected` }, count(it.rejected))
          : "0",
      "number",
    ],
  ]);
}

/** @param {CollectionStatus[]} all */
function collections(all) {
  if (all.length === 0) return dropZone("Nothing is stored yet.");
  const largest = Math.max(...all.map((it) => it.tally.bytes));
  return table(all, [
    [
      "Collection",
      ({ collection: { name, options } }) =>
        link(options.plain ? "query" : "chart", { collection: name }, name),
      "strong",
    ],
    [
      "Shard key",
      ({ collection: { options } }) =>
        options.plain ? span("muted", "plain, on one shard") : span("code", options.shardKeyJson),
    ],
    ["Keeps", ({ collection }) => retention(collection.options)],
    [
      "Chunks",
      ({ collection }) => link("chunks", { collection: collection.name }, count(collection.chunks)),
      "number",
    ],
    ["Rows", (it) => unlessUnknown(it, count(it.tally.readings + it.tally.documents)), "number"],
    ["Overwrites", (it) => unlessUnknown(it, count(it.tally.overwrites)), "number"],
    [
      "Size",
      (it) => unlessUnknown(it, meter(bytes(it.tally.bytes), it.tally.bytes / largest)),
      "number",
    ],
  ]);
}

/** @param {Collection["options"]} options */
function retention({ keepRawMillis: raw, keepSummariesMillis: summaries }) {
  const limits = [raw && `raw ${duration(raw)}`, summaries && `summaries ${duration(summaries)}`];
  return limits.filter(Boolean).join(", ") || span("muted", "everything");
}
