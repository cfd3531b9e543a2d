// Calls to the node that served the page.

export class Failure extends Error {
  /** @param {string} message @param {number} [status] @param {number} [code] MongoDB's */
  constructor(message, status = 0, code = 0) {
    super(message);
    this.hasExpired = code === 239;
    this.isForbidden = status === 401 || status === 403;
  }

  /** @param {unknown} error */
  static of(error) {
    return error instanceof Failure ? error : new Failure(String(error));
  }
}

/** @param {string} path @param {RequestInit} request @returns {Promise<string>} */
async function call(path, request) {
  // Relative, so that a proxy may serve it under a prefix; fetch refuses a base with a password.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, { cache: "no-store", ...request }).catch(() => {
    throw new Failure("The node does not answer. Check that it is running.");
  });
  const text = await response.text().catch(() => {
    throw new Failure("The answer was cut short. Try again.");
  });
  if (response.ok) return text;
  const isSondes = response.headers.get("content-type")?.includes("json");
  const { error, code } = isSondes ? JSON.parse(text) : { error: null, code: 0 };
  const { status } = response;
  throw new Failure(error ?? `The request failed with status ${status}.`, status, code);
}

/** @param {string} path @param {AbortSignal} [signal] @returns {Promise<any>} */
export async function report(path, signal) {
  return JSON.parse(await call(`v1/${path}`, { signal }));
}

/** @param {AbortSignal} signal @returns {Promise<CollectionStatus[]>} */
export const collections = (signal) => report("collections", signal);

/**
 * The answer's text. The pipeline is text too, since parsing it here would reorder keys and round
 * large integers.
 * @param {string} collection @param {string} pipeline
 * @param {Record<string, string>} options @param {AbortSignal} signal
 */
export function queryText(collection, pipeline, options, signal) {
  const path = `v1/query/${encodeURIComponent(collection)}?${new URLSearchParams(options)}`;
  return call(path, { method: "POST", body: pipeline, signal });
}

/**
 * @param {string} collection @param {object[]} stages @param {AbortSignal} signal
 * @param {"json" | "canonical"} [format] @returns {Promise<Row[]>}
 */
export async function query(collection, stages, signal, format = "json") {
  return JSON.parse(await queryText(collection, JSON.stringify(stages), { format }, signal));
}

/**
 * Runs `work` now, and again `millis` after each run ends, while the tab is visible.
 * @param {number} millis @param {AbortSignal} signal
 * @param {() => Promise<void>} work @param {(failure: Failure) => void} failed
 */
export async function repeat(millis, signal, work, failed) {
  for (let isFirst = true; !signal.aborted; isFirst = false) {
    try {
      if (isFirst || !document.hidden) await work();
    } catch (error) {
      const failure = Failure.of(error);
      if (!signal.aborted) failed(failure);
      if (failure.isForbidden) return;
    }
    await new Promise((resolve) => setTimeout(resolve, millis));
  }
}
