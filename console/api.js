// Calls to the node that served the page.

export class Failure extends Error {
  /** @param {string} message @param {number} [status] @param {Row} [answer] the server's */
  constructor(message, status = 0, answer = {}) {
    super(message);
    this.answer = answer;
    this.isAnswer = status !== 0;
    this.hasExpired = answer.code === 239;
    this.isForbidden = status === 401 || status === 403;
  }

  /** @param {unknown} error */
  static of(error) {
    return error instanceof Failure ? error : new Failure(String(error));
  }
}

/** @param {string} path @param {RequestInit} request @returns {Promise<Blob>} */
export async function call(path, request) {
  // Relative, so that a proxy may serve it under a prefix; fetch refuses a base with a password.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, { cache: "no-store", ...request }).catch(() => {
    throw new Failure("The node does not answer. Check that it is running.");
  });
  const body = await response.blob().catch(() => {
    throw new Failure("The answer was cut short. Try again.");
  });
  if (response.ok) return body;
  const answer = body.type.includes("json") ? JSON.parse(await body.text()) : {};
  const { status } = response;
  throw new Failure(answer.error ?? `The request failed with status ${status}.`, status, answer);
}

/** @param {Blob} body @returns {Promise<any>} */
export const parse = async (body) => JSON.parse(await body.text());

/** @param {string} path @param {AbortSignal} [signal] */
export const report = (path, signal) => call(`v1/${path}`, { signal }).then(parse);

/** @param {AbortSignal} signal @returns {Promise<CollectionStatus[]>} */
export const collections = (signal) => report("collections", signal);

/** @param {string} collection @param {AbortSignal} signal @returns {Promise<Field[]>} */
export const fields = (collection, signal) =>
  report(`fields/${encodeURIComponent(collection)}`, signal);

/** For a report that only some users may see. @param {unknown} error */
export const unlessForbidden = (error) =>
  Failure.of(error).isForbidden ? null : Promise.reject(error);

/**
 * A pipeline goes as text, since parsing it here would reorder keys and round large integers.
 * @param {"query" | "sql" | "write"} route @param {string} target a collection, or SQL's database
 * @param {string | Blob} body @param {Record<string, string> | string[][]} options
 * @param {AbortSignal} signal
 */
export function post(route, target, body, options, signal) {
  const path = `v1/${route}/${encodeURIComponent(target)}?${new URLSearchParams(options)}`;
  return call(path, { method: "POST", body, signal });
}

/**
 * @param {string} collection @param {object[]} stages @param {AbortSignal} signal
 * @param {"json" | "canonical"} [format] @returns {Promise<Row[]>}
 */
export function query(collection, stages, signal, format = "json") {
  return post("query", collection, JSON.stringify(stages), { format }, signal).then(parse);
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
