// The cluster's status, asked for once on behalf of every page, and its last minutes.

import { Failure, call, repeat, report, unlessForbidden } from "./api.js";
import { counted, sum } from "./format.js";

export const HISTORY_MILLIS = 300_000;
const EVERY_MILLIS = 2000;
/** A status waits two seconds for a silent broker, and as long for a silent node. */
const SLOW_MILLIS = 6000;

/** @typedef {{ time: number, rate: number | null, lag: number | null, rejected: number | null }} Sample */

/** What was not known at a time is null. @type {Sample[]} */
export const samples = [];
/** @type {Status | Failure | undefined} */
let latest;
/** When the node last answered. @type {number | undefined} */
let answeredAt;
let isSilent = false;
let mayRead = true;
const changes = new EventTarget();

/** @param {Status | Failure} outcome @param {Omit<Sample, "time">} sample */
function publish(outcome, sample = { rate: null, lag: null, rejected: null }) {
  const time = Date.now();
  samples.push({ time, ...sample });
  while (samples[0].time < time - HISTORY_MILLIS) samples.shift();
  latest = outcome;
  changes.dispatchEvent(new Event("change"));
}

/** @param {Failure} failure */
function fail(failure) {
  isSilent = !failure.isAnswer;
  publish(failure);
}

/** @param {AbortSignal} signal @returns {Promise<Status | null>} */
async function ask(signal) {
  if (mayRead) return report("status", signal).catch(unlessForbidden);
  return call("healthz", { signal }).then(() => null);
}

async function look() {
  const slow = setTimeout(() => fail(new Failure("The node does not answer.")), SLOW_MILLIS);
  const status = await ask(AbortSignal.timeout(20_000)).finally(() => clearTimeout(slow));
  answeredAt = Date.now();
  isSilent = false;
  mayRead = status !== null;
  if (!status)
    return publish(new Failure("This page needs the right to read every database.", 403));
  const { shards, sources, collections } = status;
  const read = sources.filter((source) => source.lag !== null || source.error);
  const letters = deadLetters(collections);
  publish(status, {
    rate: whyUncounted(shards) ? null : sum(shards, (shard) => shard.writes),
    lag:
      read.length > 0 && read.every((it) => it.lag !== null)
        ? sum(read, (it) => it.lag ?? 0)
        : null,
    rejected: whyUncounted(letters) ? null : sum(letters, (it) => it.tally.documents),
  });
}

repeat(EVERY_MILLIS, new AbortController().signal, look, fail);

/**
 * @param {AbortSignal} signal
 * @param {(status: Status) => void} show @param {(failure: Failure) => void} failed
 */
export function watch(signal, show, failed) {
  const tell = () => latest && (latest instanceof Failure ? failed(latest) : show(latest));
  changes.addEventListener("change", tell, { signal });
  tell();
}

/** While the node does not answer, when it last did. */
export const silentSince = () => (isSilent ? answeredAt : undefined);

/** Why a total of these would be too low. @param {{ uncounted: string | null }[]} parts */
export const whyUncounted = (parts) => parts.find((it) => it.uncounted)?.uncounted;

/** @param {CollectionStatus[]} collections */
export function deadLetters(collections) {
  return collections.filter(
    ({ collection }) => collection.options.plain && collection.name.endsWith(".rejected"),
  );
}

/** What deserves the operator's attention. @param {Status} status */
export function concerns({ warnings, sources }) {
  const ofSources = sources.flatMap(({ name, error, missed }) => {
    const lost = `${counted(missed, "message")} aged out unread; raise the topic's retention`;
    return [error, missed > 0 && lost].filter(Boolean).map((why) => `${name}: ${why}`);
  });
  return [...warnings, ...ofSources];
}
