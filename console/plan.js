// What a query read, and where each of its stages ran.

import { badge, box, card, element, figure, span } from "./dom.js";
import { bytes, count, counted } from "./format.js";

/** @param {Row} plan */
export function planCard(plan) {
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
      count(plan.summariesRead ?? 0),
      `${count(plan.hourlySummariesRead ?? 0)} hourly`,
    ),
    figure(
      "Raw readings read",
      count(plan.readingsRead ?? 0),
      `in ${counted(plan.blocksDecoded ?? 0, "block")}`,
    ),
    figure("Documents read", count(plan.documentsRead ?? 0), "of plain collections"),
    figure("Rows to the merger", count(plan.rowsToMerger ?? 0), bytes(plan.bytesToMerger ?? 0)),
  );
  /** @type {string[]} */
  const reasons = plan.whyNotSummaries ?? [];
  const words = box(
    "plan",
    box("", box("label", "Reads"), String(plan.reads ?? "")),
    reasons.length > 0 && box("", box("label", "Why not summaries"), reasons.join("; ")),
    part("On each shard", plan.shardsPart),
    part("On the merger", plan.mergerPart),
    plan.plan && box("", box("label", "In DataFusion"), element("pre", {}, plan.plan.join("\n"))),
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
