// Buttons that save a whole result as a file.

import { Failure } from "./api.js";
import { box, button, element, fill, span } from "./dom.js";

const FORMATS = { csv: "CSV", json: "JSON", parquet: "Parquet" };
/** How long the browser has to begin saving. */
const SAVE_MILLIS = 60_000;

/** @param {string} name of the file, without its ending @param {(format: string) => Promise<Blob>} fetch */
export function downloads(name, fetch) {
  const remark = span("muted", "Download");
  /** @param {string} format */
  async function save(format) {
    fill(remark, "Preparing…");
    const file = await fetch(format).catch(Failure.of);
    if (file instanceof Failure) return fill(remark, span("fault", file.message));
    const href = URL.createObjectURL(file);
    element("a", { href, download: `${name}.${format}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), SAVE_MILLIS);
    fill(remark, "Download");
  }
  const buttons = Object.entries(FORMATS).map(([format, label]) =>
    button(label, () => save(format), { name: format }),
  );
  return box("controls downloads", remark, box("group", buttons));
}
