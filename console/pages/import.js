// A file: how it would be read, and then its import.

import { Failure, parse, post } from "../api.js";
import {
  address,
  box,
  button,
  card,
  element,
  empty,
  heading,
  labelled,
  link,
  notice,
  prose,
} from "../dom.js";
import { table } from "../dom.js";
import { bytes, count, counted } from "../format.js";
import { resultTable } from "../results.js";
import { chosenFile, dropZone } from "../upload.js";

const LEAD = "Up to 48 MiB, also compressed. `sonde import` takes a file of any size.";
const LISTED_REJECTIONS = 20;

/** @param {Visit} visit */
export function importFile({ root, signal }) {
  root.append(heading("Import", LEAD));
  if (chosenFile) root.append(new Import(chosenFile, signal).element);
  root.append(box("card", dropZone("Nothing is stored until you have seen how it is read.")));
}

/** Flags as on the command line, with quotes around a value that has spaces. @param {string} text */
function flagsIn(text) {
  const flags = text.matchAll(/--([\w-]+)(?:[ =]+(?:"([^"]*)"|'([^']*)'|(?!--)(\S+)))?/g);
  return [...flags]
    .map(([, name, ...values]) => [name, values.find((it) => it !== undefined) ?? ""])
    .filter(([name]) => name !== "dry-run");
}

class Import {
  outcome = element("div", { id: "outcome", className: "stack" });
  request = new AbortController();

  /** @param {File} file @param {AbortSignal} signal */
  constructor(file, signal) {
    this.file = file;
    signal.addEventListener("abort", () => this.request.abort());
    /** @param {string} name @param {string} placeholder */
    const input = (name, placeholder, value = "") => {
      const made = element("input", { name, placeholder, value, onchange: () => this.preview() });
      // The button must not store anything but what was previewed.
      made.oninput = () => this.wait("Press Enter to read it again.");
      made.addEventListener("keydown", (event) => event.key === "Enter" && this.preview());
      return made;
    };
    const stem = file.name
      .split(".")[0]
      .toLowerCase()
      .replace(/[^a-z0-9]+/g, "_")
      .slice(0, 40);
    this.collection = input("collection", "database.collection", `data.${stem || "readings"}`);
    this.named = [
      input("device-field", "As found"),
      input("time-field", "As found"),
      input("timezone", "UTC"),
    ];
    this.flags = input("flags", "--date-order dmy");
    const labels = ["Collection", "Device field", "Time field", "Zone of its times", "Other flags"];
    const inputs = [this.collection, ...this.named, this.flags].map((it, at) =>
      labelled(labels[at], it),
    );
    this.element = box(
      "stack",
      card(file.name, bytes(file.size), box("toolbar", inputs)),
      this.outcome,
    );
    this.preview();
  }

  /** Ends the request that is under way. @param {string} text what to show in its place */
  wait(text) {
    this.request.abort();
    this.request = new AbortController();
    this.outcome.replaceChildren(box("card", empty(text)));
    return this.request.signal;
  }

  /** @param {string[][]} more @param {AbortSignal} signal @returns {Promise<any>} a report, or a Failure */
  send(more, signal) {
    const named = this.named.filter((it) => it.value).map((it) => [it.name, it.value]);
    const options = [
      ["file-name", this.file.name],
      ...named,
      ...flagsIn(this.flags.value),
      ...more,
    ];
    return post("write", this.collection.value, this.file, options, signal).then(parse, Failure.of);
  }

  async preview() {
    const signal = this.wait("Reading…");
    /** @type {ImportPreview | Failure} */
    const preview = await this.send([["dry-run", "true"]], signal);
    if (signal.aborted) return;
    if (preview instanceof Failure) return this.outcome.replaceChildren(notice(preview.message));
    const { options, notes, stored, firstRows } = preview;
    const rows = counted(stored, options.plain ? "document" : "reading");
    const store = button(`Import ${rows}`, () => this.store(options.plain), {
      className: "primary",
      disabled: stored === 0,
    });
    const key = options.plain
      ? "A plain collection"
      : `Device: ${options.deviceFields.join(", ")}. Time: ${options.timeField}.`;
    const remarks = element(
      "ul",
      { className: "notes" },
      notes.map((it) => element("li", {}, prose(it))),
    );
    this.outcome.replaceChildren(
      card("How it is read", key, box("toolbar", store), remarks, resultTable(firstRows)),
      ...rejections(preview, "would be left out"),
    );
  }

  /** @param {boolean} isPlain */
  async store(isPlain) {
    const collection = this.collection.value;
    const signal = this.wait("Importing…");
    const inputs = [this.collection, ...this.named, this.flags];
    inputs.forEach((it) => (it.disabled = true));
    // Leaving the page must not end it halfway.
    const answer = await this.send([], new AbortController().signal);
    inputs.forEach((it) => (it.disabled = false));
    if (signal.aborted) return;
    // A request with a bad row fails, and still stores the others.
    /** @type {ImportReport} */
    const report = answer instanceof Failure ? answer.answer : answer;
    if (report.stored === undefined) return this.outcome.replaceChildren(notice(answer.message));
    const page = isPlain ? "query" : "chart";
    if (report.rejected === 0) location.hash = address(page, { collection });
    const done = card(
      `Stored ${counted(report.stored, "row")}`,
      link(page, { collection }, `Open ${collection}`),
    );
    this.outcome.replaceChildren(done, ...rejections(report, "could not be stored"));
  }
}

/** @param {ImportReport} report @param {string} fate */
function rejections({ rejected, rejections }, fate) {
  if (rejected === 0) return [];
  const list = table(rejections.slice(0, LISTED_REJECTIONS), [
    ["Line", (it) => count(it.line), "number"],
    ["Reason", (it) => it.reason, "prose"],
  ]);
  return [
    card(
      `${counted(rejected, "row")} ${fate}`,
      rejected > LISTED_REJECTIONS && `The first ${LISTED_REJECTIONS}`,
      list,
    ),
  ];
}
