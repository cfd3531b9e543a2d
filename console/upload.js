// The file that the user has dropped or picked, on its way to the Import page.

import { box, element, reopen } from "./dom.js";

/** @type {File | undefined} */
export let chosenFile;

/** @param {FileList | null | undefined} files */
function choose(files) {
  if (!files?.length) return;
  chosenFile = files[0];
  if (location.hash === "#import") reopen();
  else location.hash = "#import";
}

/** Lets a file be dropped anywhere on any page. */
export function acceptDrops() {
  addEventListener("dragover", (event) => {
    if (event.dataTransfer?.types.includes("Files")) event.preventDefault();
  });
  addEventListener("drop", (event) => {
    if (event.dataTransfer?.files.length) event.preventDefault();
    choose(event.dataTransfer?.files);
  });
}

/** @param {string} lead */
export function dropZone(lead) {
  const input = element("input", {
    type: "file",
    ariaLabel: "File",
    onchange: () => choose(input.files),
  });
  return box(
    "empty",
    element("p", {}, `${lead} Drop a CSV, JSON or Parquet file here, or pick one.`),
    input,
  );
}
