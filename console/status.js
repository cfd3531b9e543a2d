// The cluster's status, asked for once on behalf of every page, and its last minutes.

import { Failure, repeat, report } from "./api.js";
import { counted, sum } from "./format.js";

export const HISTORY_MILLIS = 300_000;
const EVERY_MILLIS = 2000;

/** @typedef {{ time: number, rate: number, lag: number | null, rejected: number }} Sample */

/** @type {Sample[]} */
export const samples = [];
/** @type {Status | Failure | undefined} */
let latest;
const changes = new EventTarget();

/** @param {Status | Failure} outcome */
function publish(outcome) {
  latest = outcome;
  changes.dispatchEvent(new Event("change"));
}

async function look() {
  /** @type {Status} */
  const status = await report("status", AbortSignal.timeout(20_000));
  const time = Date.now();
  const isLagKnown = status.sources.some((source) => source.lag !== null);
  samples.push({
    time,
    rate: sum(status.shards, (shard) => shard.writes),
    lag: isLagKnown ? sum(status.sources, (source) => source.lag ?? 0) : null,
    rejected: sum(status.sources, (source) => source.rejected),
  });
  while (samples[0].time < time - HISTORY_MILLIS) samples.shift();
  publish(status);
}

repeat(EVERY_MILLIS, new AbortController().signal, look, publish);

/**
 * @param {AbortSignal} signal
 * @param {(status: Status) => void} show @param {(failure: Failure) => void} failed
 */
export function watch(signal, show, failed) {
  const tell = () => latest && (latest instanceof Failure ? failed(latest) : show(latest));
  changes.addEventListener("change", tell, { signal });
  tell();
}

/** What deserves the operator's attention. @param {Status} status */
export function concerns({ warnings, sources }) {
  const ofSources = sources.flatMap(({ name, error, missed }) => {
    const lost = `${counted(missed, "message")} aged out unread; raise the topic's retention`;
    return [error, missed > 0 && lost].filter(Boolean).map((why) => `${name}: ${why}`);
  });
  return [...warnings, ...ofSources];
}
