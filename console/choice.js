// The collection and the devices that a page's address names.

import { Failure } from "./api.js";
import { address, labelled, select } from "./dom.js";

/**
 * The collection in the address, or else the first that `suits`. It shows a picker in the page's
 * heading, and fails if the one in the address is not among `names`.
 * @param {string} page @param {Visit} visit @param {string[]} names
 * @param {(name: string) => boolean} [suits]
 * @returns {string | undefined}
 */
export function chooseCollection(page, { root, parameters }, names, suits = () => true) {
  const chosen = parameters.get("collection") ?? names.find(suits) ?? names.at(0);
  if (chosen === undefined) return;
  const isKnown = names.includes(chosen);
  const controls = root.querySelector(".heading .controls");
  if (names.length > 0 && !controls?.contains(document.activeElement)) {
    const picker = select("collection", isKnown ? names : ["", ...names], chosen, (collection) => {
      location.hash = address(page, { collection });
    });
    controls?.replaceChildren(labelled("Collection", picker));
  }
  if (isKnown) return chosen;
  throw new Failure(
    `There is no collection ${chosen} for this page. It may have been dropped, or be one that you may not read.`,
  );
}

/** An address may hold anything. @param {string | null} json @returns {any[]} */
export function listIn(json) {
  try {
    const list = JSON.parse(json ?? "[]");
    return Array.isArray(list) ? list : [];
  } catch {
    return [];
  }
}
