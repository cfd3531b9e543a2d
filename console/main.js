// The console's frame: which page shows, and the cluster's health beside it.
//
// A page's state is in the address, as `#page?parameters`, so that links and Back work.

import { badge, element, fill } from "./dom.js";
import { counted } from "./format.js";
import { chart } from "./pages/chart.js";
import { chunks } from "./pages/chunks.js";
import { cluster } from "./pages/cluster.js";
import { jobs } from "./pages/jobs.js";
import { letters } from "./pages/letters.js";
import { overview } from "./pages/overview.js";
import { pipeline } from "./pages/pipeline.js";
import { concerns, watch } from "./status.js";

const PAGES = [
  { name: "overview", title: "Overview", show: overview },
  { name: "chart", title: "Chart", show: chart },
  { name: "pipeline", title: "Pipeline", show: pipeline },
  { name: "cluster", title: "Cluster", show: cluster },
  { name: "chunks", title: "Chunks", show: chunks },
  { name: "jobs", title: "Jobs", show: jobs },
  { name: "letters", title: "Dead letters", show: letters },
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
  const links = PAGES.map((it) => {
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

addEventListener("hashchange", route);
route();

watch(
  new AbortController().signal,
  (status) => {
    const count = concerns(status).length;
    const health = count ? badge(counted(count, "warning"), "warn") : badge("Healthy", "good");
    fill(part("#health"), element("a", { href: "#overview" }, health));
  },
  (failure) => fill(part("#health"), failure.isForbidden ? null : badge("No answer", "bad")),
);
