// An editor for SQL and pipelines, with their results and their plans.
//
// A pipeline can write, so no query is ever taken from the address, or run unasked.

import { Failure, collections, fields, parse, post, query as aggregate } from "../api.js";
import { chooseCollection } from "../choice.js";
import {
  box,
  button,
  card,
  element,
  empty,
  failureNotice,
  fill,
  heading,
  link,
  notice,
} from "../dom.js";
import { outlet, reopen, span, toggles } from "../dom.js";
import { downloads } from "../download.js";
import { Editor, pipelineLanguage, sqlLanguage } from "../editor.js";
import { count, counted } from "../format.js";
import { planCard } from "../plan.js";
import { fieldName } from "../readings.js";
import { resultChart, resultTable } from "../results.js";
import { forGood, forThisTab } from "../storage.js";
import { dropZone } from "../upload.js";
import { time, zone } from "../zone.js";

/** @typedef {"SQL" | "Pipeline"} Language */
/** @typedef {{ text: string, zone: string, rows: Row[], at: number, millis: number }} Result */

const MOST_ROWS = 1000;
const MOST_REMEMBERED = 30;

/** @param {Visit} visit */
export async function query(visit) {
  const { root, signal } = visit;
  root.append(heading("Query", "SQL, or a MongoDB aggregation pipeline in Extended JSON."));
  const page = outlet(root);
  try {
    const all = new Map(
      (await collections(signal)).map((it) => [it.collection.name, it.collection.options]),
    );
    const names = [...all].flatMap(([name, { plain }]) =>
      plain ? [name] : [name, `${name}.buckets`],
    );
    const name = chooseCollection("query", visit, names, (it) => all.get(it)?.plain === false);
    if (!name) return page.show(box("card", dropZone("There is nothing to query yet.")));
    // A query can be written without completions.
    const known = all.has(name) ? await fields(name, signal).catch(() => []) : [];
    page.show(new Workbench(name, names, known.map(fieldName), all.get(name), signal).element);
  } catch (error) {
    page.fail(Failure.of(error));
  }
}

/** @param {string} name @returns {[database: string, collection: string]} */
const split = (name) => [name.slice(0, name.indexOf(".")), name.slice(name.indexOf(".") + 1)];

/** @param {Language} language @param {string} table @param {Collection["options"]} [options] */
function example(language, table, options) {
  const quoted = (/** @type {string} */ name) => `"${name.replaceAll('"', '""')}"`;
  if (!options || options.plain) {
    return language === "SQL" ? `SELECT * FROM ${quoted(table)} LIMIT 20` : '[{"$limit": 20}]';
  }
  const { deviceFields, timeField } = options;
  if (language === "SQL") {
    const device = deviceFields.map(quoted).join(", ");
    return `SELECT ${device}, count(*) AS readings, max(${quoted(timeField)}) AS latest
FROM ${quoted(table)}
GROUP BY ${device}
ORDER BY readings DESC
LIMIT 10`;
  }
  const [time, ...device] = [timeField, ...deviceFields].map((name) => JSON.stringify(`$${name}`));
  const key = device.length > 1 ? `[${device.join(", ")}]` : device[0];
  return `[
  {"$group": {"_id": ${key}, "readings": {"$sum": 1}, "latest": {"$max": ${time}}}},
  {"$sort": {"readings": -1}},
  {"$limit": 10}
]`;
}

/** The collection that a pipeline ends by writing to, if any. @param {string} text @param {string} database */
function outputOf(text, database) {
  try {
    // The server also takes these, which JSON lacks.
    const parsed = JSON.parse(text.replace(/-?\b(NaN|Infinity)(?=\s*[,\]}])/g, "0"));
    const { $out, $merge } = (parsed.pipeline ?? parsed).at(-1);
    const target = $out ?? $merge.into ?? $merge;
    return `${target.db ?? database}.${target.coll ?? target}`;
  } catch {
    return undefined;
  }
}

class Workbench {
  results = element("div", { id: "results" });
  history = box("history");
  request = new AbortController();
  drawing = new AbortController();
  stop = button("Stop", () => this.request.abort(), { hidden: true });

  /**
   * @param {string} collection @param {string[]} names of all collections @param {string[]} columns
   * @param {Collection["options"] | undefined} options @param {AbortSignal} signal
   */
  constructor(collection, names, columns, options, signal) {
    /** @type {Language} */
    const language = forGood.get("language") === "Pipeline" ? "Pipeline" : "SQL";
    const [database, table] = split(collection);
    this.collection = collection;
    this.isSql = language === "SQL";
    this.key = `${language} ${collection}`;
    this.deviceFields = options?.deviceFields ?? [];
    this.signal = signal;
    signal.addEventListener("abort", () =>
      [this.request, this.drawing].forEach((it) => it.abort()),
    );

    const tables = names.map(split).filter((it) => it[0] === database);
    const schema = Object.fromEntries(
      tables.map(([, name]) => [name, name === table ? columns : []]),
    );
    this.editor = new Editor(
      forGood.get(`draft ${this.key}`) ?? example(language, table, options),
      this.isSql ? sqlLanguage(schema, table) : pipelineLanguage(columns),
      { run: () => this.run(), changed: (text) => forGood.set(`draft ${this.key}`, text) },
      signal,
    );
    const languages = toggles(["SQL", "Pipeline"], language, (chosen) => {
      forGood.set("language", chosen);
      reopen();
    });
    const actions = box(
      "controls",
      button("Run", () => this.run(), { className: "primary" }),
      button("Explain", () => this.explain(), { name: "explain" }),
      this.stop,
      span("muted", "Ctrl+Enter runs it"),
    );
    const toolbar = box("toolbar", actions, box("controls", box("group", languages)));
    this.element = box(
      "stack",
      box("card open", this.editor.element, toolbar),
      this.results,
      card("History", null, this.history),
    );
    this.showHistory();
    const last = forThisTab.get("result");
    if (last?.key === this.key) this.results.append(this.resultCard(last));
  }

  /** @param {string} text @param {Record<string, string>} options @param {AbortSignal} signal */
  send(text, options, signal, timezone = zone) {
    if (this.isSql)
      return post("sql", split(this.collection)[0], text, { ...options, timezone }, signal);
    return post("query", this.collection, text, options, signal);
  }

  /** @param {(text: string, signal: AbortSignal) => Promise<Node>} work gives what to show */
  async attempt(work) {
    [this.request, this.drawing].forEach((it) => it.abort());
    const mine = (this.request = new AbortController());
    this.remember(this.editor.text);
    this.editor.mark();
    forThisTab.set("result", null);
    this.results.replaceChildren(box("card", empty("Running…")));
    this.stop.hidden = false;
    const outcome = await work(this.editor.text, mine.signal).catch(Failure.of);
    if (mine !== this.request || this.signal.aborted) return;
    this.stop.hidden = true;
    if (!(outcome instanceof Failure)) return this.results.replaceChildren(outcome);
    if (mine.signal.aborted) return this.results.replaceChildren(notice("Stopped.", "warn"));
    this.editor.mark(outcome);
    this.results.replaceChildren(failureNotice(outcome, () => this.attempt(work)));
  }

  explain() {
    return this.attempt(async (text, signal) =>
      planCard(await this.send(text, { explain: "true" }, signal).then(parse)),
    );
  }

  run() {
    return this.attempt(async (text, signal) => {
      const started = performance.now();
      const options = { format: "canonical", limit: String(MOST_ROWS + 1) };
      const rows = await this.send(text, options, signal).then(parse);
      const output = !this.isSql && outputOf(text, split(this.collection)[0]);
      if (output) return writtenCard(output, signal);
      const result = {
        key: this.key,
        text,
        zone,
        rows,
        at: Date.now(),
        millis: performance.now() - started,
      };
      forThisTab.set("result", result);
      return this.resultCard(result);
    });
  }

  /** @param {Result} result */
  resultCard({ text, zone, rows: all, at, millis }) {
    const rows = all.slice(0, MOST_ROWS);
    const title =
      all.length > MOST_ROWS ? `The first ${count(MOST_ROWS)} rows` : counted(rows.length, "row");
    const when = `${count(millis)} ms, at ${time(at)}`;
    if (rows.length === 0) return card(title, when, empty("The query gave no rows."));
    const [views, body] = [box("group"), box("")];
    /** @param {string} view */
    const show = (view) => {
      this.drawing.abort();
      this.drawing = new AbortController();
      forThisTab.set("view", view);
      views.replaceChildren(...toggles(["Table", "Chart"], view, show));
      body.replaceChildren(
        view === "Chart"
          ? resultChart(rows, this.deviceFields, this.drawing.signal)
          : resultTable(rows),
      );
    };
    show(forThisTab.get("view") ?? "Table");
    const save = downloads(this.collection, (format) =>
      this.send(text, { format }, this.signal, zone),
    );
    return card(title, when, box("toolbar", views, save), body);
  }

  /** @returns {string[]} */
  get remembered() {
    return forGood.get(`history ${this.key}`) ?? [];
  }

  /** @param {string} text */
  remember(text) {
    forGood.set(
      `history ${this.key}`,
      [...new Set([text, ...this.remembered])].slice(0, MOST_REMEMBERED),
    );
    this.showHistory();
  }

  showHistory() {
    const entries = this.remembered.map((text) => button(text, () => (this.editor.text = text)));
    fill(this.history);
    this.history.append(
      ...(entries.length > 0 ? entries : [empty("Queries that you run are kept in this browser.")]),
    );
  }
}

/** @param {string} collection @param {AbortSignal} signal */
async function writtenCard(collection, signal) {
  const [[{ total } = { total: 0 }], rows] = await Promise.all([
    aggregate(collection, [{ $count: "total" }], signal),
    aggregate(collection, [{ $limit: MOST_ROWS }], signal, "canonical"),
  ]);
  const title = `Wrote to ${collection}, which now has ${counted(total, "row")}`;
  return card(
    title,
    link("query", { collection }, "Query it"),
    rows.length > 0 && resultTable(rows),
  );
}
