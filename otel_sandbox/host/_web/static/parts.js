// Pieces that several pages share.

import { fill, h, region } from "./dom.js";
import { moment, number, shortId, took } from "./format.js";
import { callLink, get, remember, workerLink } from "./server.js";

const ROWS_AT_FIRST = 100;
const MOST_ROWS = 5000;
const TYPING_PAUSE_MS = 200;

export const OUTCOMES = ["failed", "running", "ok", "unknown"];

export const badge = (outcome, cause) => h(`span.badge.${outcome}`, cause || outcome);
export const workerName = (id) => h("span.worker", { title: id }, shortId(id));

/** A list whose rows are links. `kind` picks its columns in the style sheet. */
export function list(kind, headings, rows) {
  const head = h("div.row.head", headings.map((heading) => h("span", heading)));
  return h(`div.list.${kind}`, head, rows);
}

export function row(href, ...cells) {
  return h("a.row", { href }, cells.map((cell) => h("span", cell)));
}

/** The one line that best says why: an exception's message, or else the last thing printed. */
export function gist({ cause, explanation, last_words }) {
  const raised = cause && explanation.includes(`${cause}: `);
  return last_words.length && !raised ? h("code", last_words.at(-1)) : explanation;
}

export function callList({ calls }) {
  if (!calls.length) return h("p.none", "No calls.");
  return list(
    "calls",
    ["Outcome", "Tool", "Worker", "Last words", "Started", "Took"],
    calls.map((call) =>
      row(
        callLink(call),
        badge(call.outcome, call.cause),
        h("b", call.tool),
        workerName(call.worker),
        gist(call),
        moment(call.start_ns),
        took(call),
      ),
    ),
  );
}

export function workerBadge({ outcome, cause }) {
  const label = { ok: "exited", failed: cause || "failed", unknown: "ended" }[outcome];
  return badge(outcome === "unknown" ? "neutral" : outcome, label);
}

export function workerList({ workers }) {
  if (!workers.length) return h("p.none", "No workers.");
  return list(
    "workers",
    ["Process", "Worker", "Service", "Calls", "Last heard"],
    workers.map((worker) =>
      row(
        workerLink(worker.id),
        workerBadge(worker),
        h("b", workerName(worker.id)),
        worker.service,
        [
          h("span.total", number(worker.calls)),
          worker.failed_calls > 0 && h("span.bad", `${number(worker.failed_calls)} failed`),
          worker.running_calls > 0 && h("span.busy", `${number(worker.running_calls)} running`),
          worker.cause && worker.outcome !== "failed" && h("span.bad", `child: ${worker.cause}`),
        ],
        moment(worker.last_ns),
      ),
    ),
  );
}

/** A list from the endpoint `name` that grows on request. `filters` may change between updates. */
export function growingList(name, draw, filters, limit = ROWS_AT_FIRST) {
  let asked = 0;
  const more = () => {
    limit = Math.min(limit * 4, MOST_ROWS);
    element.update();
  };
  const element = region("div", (data) => [
    draw(data),
    data.more &&
      (limit < MOST_ROWS
        ? h("button.more", { onclick: more }, "Show more")
        : h("p.none", "There are more. Narrow the filters to see them.")),
  ]);
  element.update = async () => {
    const mine = ++asked;
    const data = await get(name, { ...filters, limit });
    if (mine === asked) element.show(data);
  };
  return element;
}

/** Controls that keep `filters` and the page's address up to date, and then call `changed`. */
export function controls(filters, changed) {
  const set = (name, value) => {
    filters[name] = value;
    remember({ [name]: value, at: "" });
    changed();
  };
  return {
    choice(name, all, values) {
      const select = h("select", { name, ariaLabel: name, onchange: () => set(name, select.value) });
      let offered;
      select.offer = (values) => {
        const choices = [...new Set([...values, filters[name]].filter(Boolean))];
        if (offered === (offered = JSON.stringify(choices))) return;
        const options = choices.map((value) => h("option", { value }, value));
        fill(select, h("option", { value: "" }, all), options);
        select.value = filters[name] ?? "";
      };
      select.offer(values);
      return select;
    },
    text(name, placeholder) {
      let timer;
      const input = h("input", { type: "search", name, placeholder, ariaLabel: placeholder });
      input.value = filters[name] ?? "";
      input.oninput = () => {
        clearTimeout(timer);
        timer = setTimeout(() => input.isConnected && set(name, input.value), TYPING_PAUSE_MS);
      };
      return input;
    },
    /** A filter that only a link sets. */
    chip(name) {
      const remove = () => {
        chip.remove();
        set(name, "");
      };
      const chip = h("button", { onclick: remove, title: "Remove" }, `${name}: ${filters[name]} ×`);
      return filters[name] && chip;
    },
  };
}

export function facts(title, attributes) {
  const pairs = Object.entries(attributes).map(([key, value]) => [
    h("dt", key),
    h("dd", typeof value === "string" ? value : JSON.stringify(value)),
  ]);
  return h("details.facts", h("summary", title), h("dl", pairs));
}
