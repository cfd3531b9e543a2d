// The console's frame: which page shows, the time zone, and the cluster's health.
//
// A page's state is in the address, as `#page?parameters`, so that links and Back work.

import { badge, element, fill, notice, reopen, select } from "./dom.js";
import { age, counted } from "./format.js";
import { alerts } from "./pages/alerts.js";
import { backups } from "./pages/backups.js";
import { chart } from "./pages/chart.js";
import { chunks } from "./pages/chunks.js";
import { cluster } from "./pages/cluster.js";
import { device } from "./pages/device.js";
import { importFile } from "./pages/import.js";
import { jobs } from "./pages/jobs.js";
import { letters } from "./pages/letters.js";
import { overview } from "./pages/overview.js";
import { query } from "./pages/query.js";
import { concerns, silentSince, watch } from "./status.js";
import { acceptDrops } from "./upload.js";
import { ZONES, chooseZone, time, zone } from "./zone.js";

const PAGES = [
  { name: "overview", title: "Overview", show: overview },
  { name: "chart", title: "Chart", show: chart },
  { name: "query", title: "Query", show: query },
  { name: "import", title: "Import", show: importFile },
  { name: "alerts", title: "Alerts", show: alerts },
  { name: "jobs", title: "Jobs", show: jobs },
  { name: "letters", title: "Dead letters", show: letters },
  { name: "cluster", title: "Cluster", show: cluster },
  { name: "chunks", title: "Chunks", show: chunks },
  { name: "backups", title: "Backups", show: backups },
  { name: "device", title: "Device", show: device, isUnlisted: true },
];

/** @param {string} selector */
const part = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

let visit = new AbortController();

function route() {
  const [name, ...rest] = location.hash.slice(1).split("?");
  const page = PAGES.find((it) => it.name === name) ?? PAGES[0];
  visit.abort();
  visit = new AbortController();
  document.title = `Sonde · ${page.title}`;
  const links = PAGES.filter((it) => !it.isUnlisted).map((it) => {
    return element(
      "a",
      { href: `#${it.name}`, ariaCurrent: it === page ? "page" : null },
      it.title,
    );
  });
  fill(part("nav"), links);
  const root = element("div", { className: "page", id: `${page.name}-page` });
  part("main").replaceChildren(root);
  page.show({ root, parameters: new URLSearchParams(rest.join("?")), signal: visit.signal });
}

function showSilence() {
  const since = silentSince();
  const text =
    since &&
    `The node has not answered for ${age(Date.now() - since)}. This page's data is from ${time(since)} or earlier.`;
  fill(part("#silence"), text ? notice(text) : null);
}

const zonePicker = select("zone", ZONES, zone, (name) => {
  chooseZone(name);
  reopen();
});
zonePicker.ariaLabel = "Time zone";
part("#zone").append(zonePicker);

addEventListener("hashchange", route);
route();
acceptDrops();
setInterval(showSilence, 1000);

watch(
  new AbortController().signal,
  (status) => {
    const count = concerns(status).length;
    const health = count ? badge(counted(count, "warning"), "warn") : badge("Healthy", "good");
    fill(part("#health"), element("a", { href: "#overview" }, health));
  },
  (failure) =>
    fill(
      part("#health"),
      failure.isForbidden ? null : badge(failure.isAnswer ? "Unknown" : "No answer", "bad"),
    ),
);
