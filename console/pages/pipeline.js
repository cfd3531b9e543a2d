// A box for pipelines, with their results and their plans.
//
// A pipeline can write, so none is ever taken from the address, or run unasked.

import { Failure, collections, queryText } from "../api.js";
import {
  address,
  badge,
  box,
  button,
  card,
  collectionPicker,
  element,
  empty,
  figure,
} from "../dom.js";
import { heading, notice, outlet, span, table } from "../dom.js";
import { bytes, count, counted, parseExactly } from "../format.js";

const LEAD = "A MongoDB aggregation pipeline, in Extended JSON.";
const MOST_ROWS = 500;
const MOST_COLUMNS = 100;
const LONGEST_CELL = 500;

/** What was typed for each collection, until the tab is closed. @type {Map<string, string>} */
const drafts = new Map();

/** @param {Visit} visit */
export async function pipeline({ root, parameters, signal }) {
  root.append(heading("Pipeline", LEAD));
  const page = outlet(root);
  const listed = await collections(signal).catch(Failure.of);
  if (listed instanceof Failure) return page.fail(listed);
  const all = listed.flatMap(({ collection: { name, options } }) => {
    const own = { name, example: example(options) };
    return options.plain ? [own] : [own, { name: `${name}.buckets`, example: '[{"$limit": 20}]' }];
  });
  const readings = listed.find((it) => !it.collection.options.plain)?.collection.name;
  const chosen =
    all.find((it) => it.name === (parameters.get("collection") ?? readings)) ?? all.at(0);
  if (!chosen) {
    return page.show(
      box(
        "card",
        empty(
          "There is nothing to query yet.",
          "sonde import readings.csv --collection plant.readings",
        ),
      ),
    );
  }
  const picker = collectionPicker(
    all.map((it) => it.name),
    chosen.name,
    (collection) => {
      location.hash = address("pipeline", { collection });
    },
  );
  root.firstChild?.replaceWith(heading("Pipeline", LEAD, picker));
  page.show(editor(chosen.name, drafts.get(chosen.name) ?? chosen.example, signal));
}

/** @param {Collection["options"]} options */
function example({ plain, deviceFields, timeField }) {
  if (plain) return '[{"$limit": 20}]';
  const [time, ...device] = [timeField, ...deviceFields].map((name) => JSON.stringify(`$${name}`));
  const key = device.length > 1 ? `[${device.join(", ")}]` : device[0];
  return `[
  {"$group": {"_id": ${key}, "readings": {"$sum": 1}, "latest": {"$max": ${time}}}},
  {"$sort": {"readings": -1}},
  {"$limit": 10}
]`;
}

/** @param {string} collection @param {string} value @param {AbortSignal} signal */
function editor(collection, value, signal) {
  const text = element("textarea", { value, rows: 7, spellcheck: false, ariaLabel: "Pipeline" });
  const [results, plan] = [element("div", { id: "results" }), element("div", { id: "plan" })];
  let request = new AbortController();
  signal.addEventListener("abort", () => request.abort());
  const stop = button("Stop", () => request.abort(), { hidden: true });

  /** @param {boolean} wantsRows */
  async function run(wantsRows) {
    request.abort();
    const mine = (request = new AbortController());
    const [stages, limit, started] = [text.value, String(MOST_ROWS + 1), performance.now()];
    let place = wantsRows ? results : plan;
    [results, plan].forEach((part) => part.replaceChildren());
    place.append(box("card", empty("Running…")));
    stop.hidden = false;
    try {
      if (wantsRows) {
        const rows = parseExactly(await queryText(collection, stages, { limit }, mine.signal));
        results.replaceChildren(resultsCard(rows, performance.now() - started));
        place = plan;
      }
      /** @type {Record<string, string>} */
      const options = wantsRows ? { limit, explain: "true" } : { explain: "true" };
      plan.replaceChildren(
        planCard(JSON.parse(await queryText(collection, stages, options, mine.signal))),
      );
    } catch (error) {
      if (mine !== request) return;
      place.replaceChildren(
        mine.signal.aborted ? notice("Stopped.", "warn") : notice(Failure.of(error).message),
      );
    }
    stop.hidden = true;
  }

  text.oninput = () => drafts.set(collection, text.value);
  text.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) run(true);
  };
  const actions = box(
    "controls",
    button("Run", () => run(true), { className: "primary" }),
    button("Plan only", () => run(false)),
    stop,
  );
  return box(
    "stack",
    box("card editor", text, box("toolbar", actions, span("muted", "Ctrl+Enter runs it"))),
    results,
    plan,
  );
}

/** @param {Row[]} all @param {number} millis */
function resultsCard(all, millis) {
  const rows = all.slice(0, MOST_ROWS).map((row) => new Map(Object.entries(row)));
  const names = [...new Set(rows.flatMap((row) => [...row.keys()]))];
  /** @type {[string, (row: Map<string, unknown>) => string | Node, string][]} */
  const columns = names.slice(0, MOST_COLUMNS).map((name) => {
    const isNumeric = rows.every((row) =>
      ["number", "bigint"].includes(typeof (row.get(name) ?? 0)),
    );
    return [name, (row) => cell(row.get(name)), isNumeric ? "number" : ""];
  });
  const title =
    all.length > MOST_ROWS ? `The first ${MOST_ROWS} rows` : counted(rows.length, "row");
  const hidden =
    names.length > MOST_COLUMNS ? `${MOST_COLUMNS} of ${count(names.length)} columns, ` : "";
  return card(
    title,
    `${hidden}${count(millis)} ms`,
    rows.length > 0 ? table(rows, columns) : empty("The pipeline gave no rows."),
  );
}

/** @param {unknown} value */
function cell(value) {
  if (value == null) return span("muted", value === null ? "null" : "");
  const text = String(value);
  return text.length > LONGEST_CELL ? `${text.slice(0, LONGEST_CELL)}…` : text;
}

/** @param {Row} plan */
function planCard(plan) {
  /** @param {string} title @param {object[]} stages */
  const part = (title, stages = []) => {
    const lines = stages.map((stage) =>
      element("li", { className: "code" }, JSON.stringify(stage)),
    );
    return box(
      "",
      box("label", title),
      lines.length > 0 ? element("ol", {}, lines) : span("muted", "No stages"),
    );
  };
  const shards = plan.shards ?? [];
  const costs = box(
    "figures",
    figure("Shards asked", count(shards.length), shards.join(", ")),
    figure(
      "Summaries read",
      count(plan.summariesRead),
      `${count(plan.hourlySummariesRead)} hourly`,
    ),
    figure(
      "Raw readings read",
      count(plan.readingsRead),
      `in ${counted(plan.blocksDecoded, "block")}`,
    ),
    figure("Documents read", count(plan.documentsRead), "of plain collections"),
    figure("Rows to the merger", count(plan.rowsToMerger), bytes(plan.bytesToMerger)),
  );
  /** @type {string[]} */
  const reasons = plan.whyNotSummaries ?? [];
  const words = box(
    "plan",
    box("", box("label", "Reads"), String(plan.reads ?? "")),
    reasons.length > 0 && box("", box("label", "Why not summaries"), reasons.join("; ")),
    part("On each shard", plan.shardsPart),
    part(`On the merger, after ${plan.mergeType}`, plan.mergerPart),
    element(
      "details",
      {},
      element("summary", {}, "As JSON"),
      element("pre", {}, JSON.stringify(plan, null, 2)),
    ),
  );
  return card(
    "Plan",
    plan.targeted ? badge("targeted", "good") : badge("not targeted", "calm"),
    costs,
    words,
  );
}
