// A box that finds devices among any number of them.

import { Failure } from "./api.js";
import { box, button, element } from "./dom.js";
import { LISTED_DEVICES, deviceName } from "./readings.js";

/** @import { Device, Readings } from "./readings.js" */

const TYPING_PAUSE_MILLIS = 200;

/** @param {Readings} readings @param {(device: Device) => void} choose */
export function deviceFinder(readings, choose) {
  const input = element("input", {
    type: "search",
    name: "device",
    placeholder: "Add a device…",
    ariaLabel: "Add a device",
    autocomplete: "off",
  });
  const list = element("div", { className: "choices", hidden: true });
  const finder = box("finder", input, list);
  const choices = () => [...list.querySelectorAll("button")];
  let [timer, turn] = [0, 0];

  function close() {
    turn += 1;
    clearTimeout(timer);
    list.hidden = true;
  }

  /** @param {Device} device */
  function pick(device) {
    input.value = "";
    close();
    choose(device);
  }

  async function search() {
    const mine = ++turn;
    const found = await readings.devices(input.value.trim()).catch(Failure.of);
    if (mine !== turn) return;
    if (found instanceof Failure) list.replaceChildren(box("note", found.message));
    else {
      list.replaceChildren(
        ...found.map((device) => button(deviceName(device), () => pick(device))),
      );
      if (found.length === 0) list.append(box("note", "No device has that in its name."));
      if (found.length === LISTED_DEVICES) list.append(box("note", "Type to find others."));
    }
    list.hidden = false;
  }

  input.onfocus = search;
  input.onclick = () => list.hidden && search();
  input.oninput = () => {
    close();
    timer = setTimeout(search, TYPING_PAUSE_MILLIS);
  };
  // Safari gives a button no focus, so a press would close the list before its click.
  list.onmousedown = (event) => event.preventDefault();
  finder.addEventListener("focusout", ({ relatedTarget }) => {
    if (!(relatedTarget instanceof Node && finder.contains(relatedTarget))) close();
  });
  finder.onkeydown = async (event) => {
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (move) {
      event.preventDefault();
      const at = choices().findIndex((choice) => choice === document.activeElement);
      choices()[at + move]?.focus();
    } else if (event.key === "Escape") close();
    else if (event.key === "Enter" && event.target === input) {
      clearTimeout(timer);
      if (list.hidden) await search();
      choices()[0]?.click();
    }
  };
  return finder;
}
