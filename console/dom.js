// The pieces that pages are made of. Strings only ever become text nodes: the server's
// Content-Security-Policy makes the browser refuse any other use of them.

import { percent } from "./format.js";

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {(Child | Child[])[]} Children */

/** Controls, and the marks that reverse the text after them. */
const UNPRINTABLE = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

/** @param {Children} children @returns {Node[]} */
function nodes(children) {
  /** @param {string} character */
  const escape = (character) => `\\u{${character.charCodeAt(0).toString(16)}}`;
  return children.flat().flatMap((child) => {
    if (typeof child === "string") return [new Text(child.replace(UNPRINTABLE, escape))];
    return child ? [child] : [];
  });
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Partial<HTMLElementTagNameMap[Tag]>} [properties]
 * @param {Children} children
 */
export function element(tag, properties = {}, ...children) {
  const made = document.createElement(tag);
  Object.assign(made, properties);
  made.append(...nodes(children));
  return made;
}

/** @param {string} className @param {Children} children */
export const box = (className, ...children) => element("div", { className }, ...children);

/** @param {string} className @param {Children} children */
export const span = (className, ...children) => element("span", { className }, ...children);

/**
 * Changes only the nodes that differ, so that a refresh keeps selections, focus and scrolling.
 * A node that stays keeps its listeners, so those must not depend on what was refreshed.
 * @param {Node} parent @param {Children} children
 */
export function fill(parent, ...children) {
  const [olds, news] = [[...parent.childNodes], nodes(children)];
  olds.slice(news.length).forEach((old) => old.remove());
  news.forEach((node, at) => {
    const old = olds[at];
    if (!old) parent.appendChild(node);
    else if (old.isEqualNode(node)) return;
    else if (old instanceof Element && old.cloneNode().isEqualNode(node.cloneNode())) {
      fill(old, [...node.childNodes]);
    } else old.replaceWith(node);
  });
}

/** @param {string} page @param {Record<string, string> | URLSearchParams} parameters */
export const address = (page, parameters) => `#${page}?${new URLSearchParams(parameters)}`;

/** @param {string} page @param {Record<string, string>} parameters @param {Children} children */
export function link(page, parameters, ...children) {
  return element("a", { href: address(page, parameters) }, ...children);
}

/** @param {string} label @param {() => void} onclick @param {Partial<HTMLButtonElement>} [more] */
export function button(label, onclick, more = {}) {
  return element("button", { type: "button", onclick, ...more }, label);
}

/** @param {string} text @param {"good" | "warn" | "bad" | "calm"} tone */
export const badge = (text, tone) => span(`badge ${tone}`, text);

/** The server's messages put commands in backticks. @param {string} text */
export function prose(text) {
  return text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? element("code", {}, part) : part));
}

/** @param {string} text @param {"warn" | "bad"} [tone] */
export function notice(text, tone = "bad") {
  return element("div", { className: `notice ${tone}`, role: "alert" }, prose(text));
}

/** @param {string} title @param {string} lead @param {Children} controls */
export function heading(title, lead, ...controls) {
  const words = box("", element("h1", {}, title), element("p", {}, prose(lead)));
  return box("heading", words, box("controls", ...controls));
}

/** @param {string} title @param {Child} aside @param {Children} children */
export function card(title, aside, ...children) {
  const head = box("card-head", element("h2", {}, title), span("aside", aside));
  return element("section", { className: "card" }, head, ...children);
}

/** What to do about having nothing to show. @param {string} text @param {string} [command] */
export function empty(text, command) {
  return box("empty", element("p", {}, text), command ? element("code", {}, command) : null);
}

/** @param {string} label @param {string} value @param {Child} [note] */
export function figure(label, value, note) {
  return box("figure", box("label", label), box("value", value), box("note", note));
}

/** @param {string} label @param {Node} control */
export const labelled = (label, control) => element("label", {}, span("label", label), control);

/** @param {string} name @param {string[]} values @param {string} chosen @param {(value: string) => void} choose */
export function select(name, values, chosen, choose) {
  const options = values.map((value) =>
    element("option", { value, selected: value === chosen }, value),
  );
  const made = element("select", { name, onchange: () => choose(made.value) }, options);
  return made;
}

/**
 * Buttons of which one is pressed.
 * @param {string[]} labels @param {unknown} chosen @param {(label: string) => void} choose
 */
export function toggles(labels, chosen, choose) {
  return labels.map((name) =>
    button(name, () => choose(name), { name, ariaPressed: String(name === chosen) }),
  );
}

/**
 * A count, unless there is a cause for it to be too low.
 * @param {{ uncounted: string | null }} of @param {Child} count
 */
export function unlessUnknown({ uncounted }, count) {
  return uncounted ? element("span", { className: "muted", title: uncounted }, "unknown") : count;
}

/** Shows the current page afresh. */
export const reopen = () => void dispatchEvent(new Event("hashchange"));

/** @param {Error} failure @param {() => void} retry */
export function failureNotice(failure, retry) {
  const made = notice(failure.message);
  made.append(button("Try again", retry, { name: "retry" }));
  return made;
}

/**
 * @template T
 * @param {T[]} rows
 * @param {[title: string, cell: (row: T) => Child | Child[], className?: string][]} columns
 */
export function table(rows, columns) {
  const head = columns.map(([title, , className = ""]) => element("th", { className }, title));
  const body = rows.map((row) => {
    const cells = columns.map(([, cell, className = ""]) =>
      element("td", { className }, cell(row)),
    );
    return element("tr", {}, cells);
  });
  const parts = [element("thead", {}, element("tr", {}, head)), element("tbody", {}, body)];
  return box("scroll", element("table", {}, parts));
}

/** A figure, with a bar for its share of the largest. @param {string} text @param {number} share */
export function meter(text, share) {
  const bar = span("");
  bar.style.width = percent(share || 0);
  return span("meter", text, span("track", bar));
}

/**
 * A page's body, under a place that shows loading and failures. What was last shown stays, dimmed,
 * while a failure lasts.
 * @param {HTMLElement} root
 */
export function outlet(root) {
  const [failures, body] = [box("stack", box("card", empty("Loading…"))), box("stack")];
  root.append(failures, body);
  return {
    body,
    /** @param {Children} children */
    show(...children) {
      this.recover();
      fill(body, ...children);
    },
    recover() {
      fill(failures);
      body.classList.remove("stale");
    },
    /** @param {Error} failure */
    fail: (failure) => {
      fill(failures, failureNotice(failure, reopen));
      body.classList.add("stale");
    },
  };
}
