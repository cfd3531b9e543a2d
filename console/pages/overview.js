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
} from "../dom.js";
import { bytes, count, counted, duration, rate, short, sum } from "../format.js";
import { colour, plot, withGaps } from "../plot.js";
import { HISTORY_MILLIS, concerns, samples, watch } from "../status.js";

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
      const [first, now] = [samples[0], samples[samples.length - 1]];
      const fresh = now.rejected - first.rejected;
      const unknown = status.sources.length > 0 ? "no broker has answered" : "no Kafka source";
      page.recover();
      fill(
        warnings,
        concerns(status).map((text) => notice(text, "warn")),
      );
      ingest(figure("Ingest", rate(now.rate), "readings a second"));
      lag(
        figure(
          "Lag",
          now.lag === null ? "–" : short(now.lag),
          now.lag === null ? unknown : "messages waiting in Kafka",
        ),
      );
      const letters = link(
        "letters",
        {},
        fresh > 0 ? `dead letters, ${count(fresh)} new` : "dead letters",
      );
      rejections(figure("Rejected", short(now.rejected), letters));
      const size = sum(status.collections, (it) => it.tally.bytes);
      const up = status.nodes.filter((node) => node.up).length;
      fill(
        stored,
        figure(
          "Stored",
          short(sum(status.collections, (it) => it.tally.readings)),
          `readings, in ${bytes(size)}`,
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
        card("Kafka sources", null, sources(status.sources)),
        card("Collections", null, collections(status.collections)),
      );
    },
    page.fail,
  );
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
    const points = withGaps(
      samples.flatMap((it) => (of(it) === null ? [] : [[it.time, of(it) ?? 0]])),
    );
    drawn.setData([points.map((point) => point[0] ?? 0), points.map((point) => point[1])]);
  };
}

/** @param {SourceStatus[]} sources */
function sources(sources) {
  const command =
    "sonde source add fleet --brokers localhost:9092 --topic readings --collection plant.readings";
  if (sources.length === 0) return empty("No source reads from Kafka.", command);
  return table(sources, [
    ["Source", (it) => it.name, "strong"],
    ["State", (it) => badge(it.state, TONES[it.state] ?? "calm")],
    ["Topic", (it) => it.topic],
    ["Collection", (it) => link("chart", { collection: it.collection }, it.collection)],
    ["Lag", (it) => (it.lag === null ? "–" : count(it.lag)), "number"],
    ["Stored", (it) => count(it.stored), "number"],
    [
      "Rejected",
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
  if (all.length === 0)
    return empty("Nothing is stored yet.", "sonde import readings.csv --collection plant.readings");
  const largest = Math.max(...all.map((it) => it.tally.bytes));
  return table(all, [
    [
      "Collection",
      ({ collection: { name, options } }) =>
        link(options.plain ? "pipeline" : "chart", { collection: name }, name),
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
    ["Rows", ({ tally }) => count(tally.readings + tally.documents), "number"],
    ["Overwrites", ({ tally }) => count(tally.overwrites), "number"],
    ["Size", ({ tally }) => meter(bytes(tally.bytes), tally.bytes / largest), "number"],
  ]);
}

/** @param {Collection["options"]} options */
function retention({ keepRawMillis: raw, keepSummariesMillis: summaries }) {
  const limits = [raw && `raw ${duration(raw)}`, summaries && `summaries ${duration(summaries)}`];
  return limits.filter(Boolean).join(", ") || span("muted", "everything");
}
