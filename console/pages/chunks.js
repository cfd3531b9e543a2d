// A collection's key line: where its chunks are, how large and how hot, and their moves.

import { collections, repeat, report, unlessForbidden } from "../api.js";
import { chooseCollection } from "../choice.js";
import {
  badge,
  box,
  card,
  element,
  empty,
  heading,
  meter,
  notice,
  outlet,
  span,
  table,
} from "../dom.js";
import { bytes, count, counted, parseExactly, percent, plain, rate, sum } from "../format.js";
import { watch } from "../status.js";
import { time } from "../zone.js";

const LEAD = "The shard key's line runs left to right, and each chunk sits on its shard.";
const LISTED = 200;
/** The part of the line that all chunks share evenly, so that an empty one shows. */
const EVEN_SHARE = 0.2;
/** The part of the line that a bound's label needs. */
const LABEL_SHARE = 0.13;

/** @param {Visit} visit */
export function chunks(visit) {
  const { root, signal } = visit;
  root.append(heading("Chunks", LEAD));
  const page = outlet(root);
  /** @type {Collection | undefined} */
  let collection;
  /** All of them, if the user may know. @type {number[]} */
  let shards = [];
  watch(
    signal,
    (status) => (shards = status.shards.map((it) => it.id)),
    () => {},
  );

  async function choose() {
    const all = new Map(
      (await collections(signal)).map((it) => [it.collection.name, it.collection]),
    );
    const name = chooseCollection(
      "chunks",
      visit,
      [...all.keys()],
      (it) => !all.get(it)?.options.plain,
    );
    return all.get(name ?? "");
  }

  repeat(
    3000,
    signal,
    async () => {
      collection ??= await choose();
      if (!collection) {
        return page.show(
          box(
            "card",
            empty("There are no collections yet.", "sonde collection create plant.readings"),
          ),
        );
      }
      const { name, options, warning } = collection;
      /** @type {[Chunk[], Balancer | null]} */
      const [chunks, balancer] = await Promise.all([
        report(`chunks/${encodeURIComponent(name)}`, signal),
        report("balancer", signal).catch(unlessForbidden),
      ]);
      const [underWay, recent] = [balancer?.underWay ?? [], balancer?.recent ?? []].map((moves) =>
        moves.filter((it) => it.collection === name),
      );
      const drains = (balancer?.drains ?? []).map(({ shard, chunks, waitingFor }) => {
        return `Shard ${shard} is draining, with ${counted(chunks, "chunk")} left${waitingFor ? `. It waits for ${waitingFor}` : ""}.`;
      });
      const line =
        chunks.length > 0
          ? keyLine(chunks, underWay, shards)
          : empty("The first write will cut it into chunks.");
      const state = balancer?.on ? badge("balancer on", "good") : badge("balancer off", "warn");
      page.show(
        box(
          "stack",
          [warning, ...drains].map((text) => (text ? notice(text, "warn") : null)),
        ),
        card("Key line", span("code", options.shardKeyJson), line),
        balancer &&
          card("Moves", state, box("moves", moves([...underWay, ...recent.toReversed()]))),
        chunks.length > 0 && list(chunks, balancer?.chunkSize),
      );
    },
    page.fail,
  );
}

/** Without the trailing minimums, which only fill out the key. @param {string} json */
function bound(json) {
  const values = Object.values(parseExactly(json));
  while (values.length > 1 && (values.at(-1)?.$minKey || values.at(-1)?.$maxKey)) values.pop();
  return values.map(plain).join(" · ");
}

/** @param {KeyRange} range */
const between = (range) => `${bound(range.minJson)} → ${bound(range.maxJson)}`;

/** @param {Chunk[]} chunks @param {Move[]} moves @param {number[]} known shards, which may have no chunk */
function keyLine(chunks, moves, known) {
  const total = sum(chunks, (it) => it.bytes);
  const hottest = Math.max(...chunks.map((it) => it.writes));
  const shards = [
    ...new Set([...known, ...chunks.map((it) => it.shard), ...moves.map((it) => it.to)]),
  ].sort((a, b) => a - b);
  const lanes = new Map(shards.map((shard) => [shard, box("lane")]));
  const bounds = box("bounds");
  let [left, labelled] = [0, -1];
  for (const chunk of chunks) {
    const width = total
      ? EVEN_SHARE / chunks.length + ((1 - EVEN_SHARE) * chunk.bytes) / total
      : 1 / chunks.length;
    /** @param {HTMLElement} part @param {number} share */
    const place = (part, share = width) => {
      Object.assign(part.style, { left: percent(left), width: percent(share) });
      return part;
    };
    const move = moves.find((it) => it.range.minJson === chunk.range.minJson);
    const title = `${between(chunk.range)}\n${bytes(chunk.bytes)}, ${rate(chunk.writes)} writes a second`;
    const block = element("div", { className: "chunk", title }, width > 0.06 && bytes(chunk.bytes));
    block.style.setProperty("--heat", percent(chunk.writes / (hottest || 1)));
    lanes.get(chunk.shard)?.append(place(block));
    if (move) lanes.get(move.to)?.append(place(box("chunk arriving", width > 0.06 && "arriving")));
    if (left - labelled >= LABEL_SHARE && left <= 1 - LABEL_SHARE) {
      // A label may run on until the next one.
      const last = bounds.lastElementChild;
      if (last instanceof HTMLElement) last.style.width = percent(left - labelled);
      bounds.append(place(span("", bound(chunk.range.minJson)), 1 - left));
      labelled = left;
    }
    left += width;
  }
  const rows = [...lanes].flatMap(([shard, lane]) => [span("strong", `Shard ${shard}`), lane]);
  const heat =
    hottest > 0 ? ["Writes a second: 0", span("ramp"), rate(hottest)] : ["No writes just now"];
  return box(
    "key-line",
    box("lanes", rows, span(""), bounds),
    box("key", span("", "Width shows size"), span("", ...heat)),
  );
}

/** @param {Move[]} moves */
function moves(moves) {
  if (moves.length === 0) return empty("No chunk of this collection has moved lately.");
  /** @param {Move} move */
  const state = ({ endedMillis, failure }) => {
    if (failure) return badge("rolled back", "bad");
    return endedMillis === null ? badge("moving", "warn") : badge("moved", "good");
  };
  return table(moves, [
    ["State", state],
    [
      "Range",
      ({ range }) => [box("", bound(range.minJson)), box("", `→ ${bound(range.maxJson)}`)],
      "code",
    ],
    ["Shards", (it) => `${it.from} → ${it.to}`],
    ["Reason", (it) => it.failure ?? it.reason, "prose"],
    ["Size", (it) => (it.endedMillis === null ? "–" : bytes(it.bytes)), "number"],
    ["Ended", (it) => (it.endedMillis === null ? "–" : time(it.endedMillis)), "number muted"],
  ]);
}

/** @param {Chunk[]} chunks @param {number} [chunkSize] */
function list(chunks, chunkSize) {
  const largest = Math.max(...chunks.map((it) => it.bytes));
  const hottest = Math.max(...chunks.map((it) => it.writes));
  const aside =
    chunks.length > LISTED
      ? `The first ${LISTED}; sonde chunk list has all`
      : !!chunkSize && `Split above ${bytes(chunkSize)}`;
  return card(
    counted(chunks.length, "chunk"),
    aside,
    table(chunks.slice(0, LISTED), [
      ["From", (it) => bound(it.range.minJson), "code"],
      ["Up to", (it) => bound(it.range.maxJson), "code"],
      ["Shard", (it) => String(it.shard)],
      ["Zone", (it) => it.zone ?? "–"],
      ["Rows", (it) => count(it.readings + it.documents), "number"],
      ["Size", (it) => meter(bytes(it.bytes), it.bytes / largest), "number"],
      ["Writes a second", (it) => meter(rate(it.writes), it.writes / hottest), "number"],
    ]),
  );
}
