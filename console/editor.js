// CodeMirror, for SQL and for pipelines.
//
// It is in a shadow root, where it can add its styles without the inline ones that the page forbids.

import { box } from "./dom.js";
import * as cm from "./vendor/codemirror.js";

/** @import { Failure } from "./api.js" */
/** @typedef {{ from: number, to: number }} Range */

const OPERATORS =
  "match group sort limit skip count project set unset unwind lookup resample setWindowFields densify fill " +
  "bucket facet merge out sum avg min max first last top percentile stdDevPop dateTrunc date increase " +
  "timeWeightedAvg timeIn eq ne gt gte lt lte in and or expr cond add subtract multiply divide";

const THEME = cm.EditorView.theme({
  "&": { maxHeight: "50vh", fontSize: "13.5px" },
  "&.cm-focused": { outline: "none" },
  ".cm-scroller": { minHeight: "150px", fontFamily: "var(--mono)" },
  ".cm-content": { padding: "12px 0", caretColor: "var(--text)" },
  ".cm-gutters": { border: "0", background: "none", color: "var(--muted)" },
  ".cm-tooltip": { border: "1px solid var(--line)", background: "var(--card)" },
});

const COLOURS = cm.HighlightStyle.define([
  { tag: [cm.tags.keyword, cm.tags.propertyName], color: "var(--series-2)" },
  { tag: cm.tags.string, color: "var(--good)" },
  { tag: [cm.tags.number, cm.tags.bool, cm.tags.null], color: "var(--warn)" },
  { tag: cm.tags.comment, color: "var(--muted)" },
]);

/** @param {Record<string, string[]>} schema each table's columns @param {string} defaultTable */
export const sqlLanguage = (schema, defaultTable) =>
  cm.sql({ dialect: cm.PostgreSQL, schema, defaultTable, upperCaseKeywords: true });

/** @param {string[]} fields */
export function pipelineLanguage(fields) {
  const options = [
    ...fields.flatMap((name) => [name, `$${name}`]).map((label) => ({ label, type: "property" })),
    ...OPERATORS.split(" ").map((name) => ({ label: `$${name}`, type: "function" })),
  ];
  /** @param {any} context */
  const autocomplete = (context) => {
    const word = context.matchBefore(/"[^"\s:,{}[\]]+/);
    return word && { from: word.from + 1, options };
  };
  const json = cm.json();
  return [json, json.language.data.of({ autocomplete })];
}

export class Editor {
  element = box("editor");

  /**
   * @param {string} doc @param {unknown} language
   * @param {{ run: () => void, changed: (text: string) => void }} listeners @param {AbortSignal} signal
   */
  constructor(doc, language, { run, changed }, signal) {
    const root = this.element.attachShadow({ mode: "open" });
    const extensions = [
      cm.keymap.of([
        { key: "Mod-Enter", run: () => (run(), true) },
        ...cm.defaultKeymap,
        ...cm.historyKeymap,
      ]),
      cm.EditorView.updateListener.of(
        (/** @type {any} */ update) => update.docChanged && changed(this.text),
      ),
      cm.EditorView.contentAttributes.of({ "aria-label": "Query" }),
      [cm.lineNumbers(), cm.lintGutter(), cm.history(), cm.bracketMatching(), cm.closeBrackets()],
      [
        cm.autocompletion(),
        cm.syntaxHighlighting(COLOURS),
        cm.EditorView.lineWrapping,
        THEME,
        language,
      ],
    ];
    this.view = new cm.EditorView({ doc, extensions, root, parent: root });
    signal.addEventListener("abort", () => this.view.destroy());
  }

  /** @returns {string} */
  get text() {
    return this.view.state.doc.toString();
  }

  set text(insert) {
    this.view.dispatch({ changes: { from: 0, to: this.view.state.doc.length, insert } });
  }

  /** Marks where a failure is, if it says. With none, it removes the mark. @param {Failure} [failure] */
  mark(failure) {
    const range = failure && (this.#stage(failure.answer.stage) ?? this.#named(failure.message));
    const marks = range ? [{ ...range, severity: "error", message: failure.message }] : [];
    this.view.dispatch(cm.setDiagnostics(this.view.state, marks));
  }

  /** @param {number | undefined} position @returns {Range | undefined} */
  #stage(position) {
    const stages = cm.syntaxTree(this.view.state).topNode.getChild("Array")?.getChildren("Object");
    const stage = stages?.[position ?? -1];
    return stage && { from: stage.from, to: stage.to };
  }

  /** The line that a message gives, or the first use of the name that it gives. @param {string} message */
  #named(message) {
    const { doc } = this.view.state;
    const [, number] = message.match(/\bline:? (\d+),? column/i) ?? [];
    if (number) {
      const { from, to } = doc.line(Math.min(Math.max(Number(number), 1), doc.lines));
      return { from, to };
    }
    const name = message
      .match(/^(?:column|relation) "([^"]+)"|^function (\w+)|^(\$\w+)/)
      ?.slice(1)
      .find(Boolean);
    const from = name ? this.text.toLowerCase().indexOf(name.toLowerCase()) : -1;
    return name && from >= 0 ? { from, to: Math.min(from + name.length, doc.length) } : undefined;
  }
}
