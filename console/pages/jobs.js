// Summary jobs, and how far behind each is.

import { repeat, report } from "../api.js";
import { badge, box, empty, heading, link, notice, outlet, table } from "../dom.js";
import { age, count, duration } from "../format.js";

/** @param {Visit} visit */
export function jobs({ root, signal }) {
  root.append(
    heading("Jobs", "Each runs a pipeline on every time window, and again where readings change."),
  );
  const page = outlet(root);
  repeat(
    3000,
    signal,
    async () => {
      /** @type {JobStatus[]} */
      const jobs = await report("jobs", signal);
      const failures = jobs.map(({ name, lastError }) =>
        lastError ? notice(`${name}: ${lastError}`) : null,
      );
      const none = empty(
        "There are no jobs.",
        "sonde job create hourly --from plant.readings --into plant.hourly",
      );
      page.show(box("stack", failures), box("card", jobs.length > 0 ? list(jobs) : none));
    },
    page.fail,
  );
}

/** @param {JobStatus[]} jobs */
function list(jobs) {
  /** @param {JobStatus} job */
  const state = ({ lastError, pendingWindows }) => {
    if (lastError) return badge("failing", "bad");
    return pendingWindows > 0 ? badge("behind", "warn") : badge("current", "good");
  };
  return table(jobs, [
    ["Job", (it) => it.name, "strong"],
    ["State", state],
    ["From", (it) => link("chart", { collection: it.from }, it.from)],
    ["Into", (it) => link("query", { collection: it.into }, it.into)],
    ["Node", (it) => it.node, "muted"],
    [
      "Window",
      (it) => (it.windowMonths ? `${it.windowMonths}mo` : duration(it.windowMillis)),
      "number",
    ],
    ["Refresh", (it) => duration(it.refreshMillis), "number"],
    ["Windows run", (it) => count(it.windowsRun), "number"],
    ["Pending", (it) => count(it.pendingWindows), "number"],
    ["Stale for", (it) => (it.staleMillis > 0 ? age(it.staleMillis) : "–"), "number"],
  ]);
}
