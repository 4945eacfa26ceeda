// Pieces that several pages share.

import { fill, fold, h, region } from "./dom.js";
import { clipped, count, moment, number, shortId, sum, took } from "./format.js";
import { callLink, get, note, remember, rolloutLink, workerLink } from "./server.js";

const ROWS_AT_FIRST = 100;
const MOST_ROWS = 5000;
const TYPING_PAUSE_MS = 200;
const ID_LETTERS = 120;

export const OUTCOMES = ["failed", "running", "ok", "unknown"];

export const VERDICTS = ["valid", "suspect", "invalid", "unknown"];
const VERDICT_TONES = { valid: "ok", suspect: "unknown", invalid: "failed", unknown: "neutral" };

export const verdictBadge = (verdict) => h(`span.badge.${VERDICT_TONES[verdict]}`, verdict);
export const badge = (outcome, cause) => h(`span.badge.${outcome}`, cause || outcome);
/** An id wraps and is not cut, since the part that tells it from the others may be anywhere. */
export const workerName = (id) => h("span.worker", { title: id }, clipped(shortId(id), ID_LETTERS));
export const toolName = (tool) => h("b.tool", clipped(tool));

/** A class for the style sheet. The origin comes from a sandbox, so it is checked. */
export const tone = (origin) => (["environment", "workload"].includes(origin) ? origin : "unsorted");
export const reasonBadge = ({ reason, origin }, ...more) =>
  h(`span.badge.reason.${tone(origin)}`, { title: `Origin: ${origin}` }, reason, more);

/** A list whose rows are links. `kind` picks its columns in the style sheet. */
export function list(kind, headings, rows) {
  const head = h(
    "div.row.head",
    headings.map((heading) => h("span", heading)),
  );
  return h(`div.list.${kind}`, head, rows);
}

export function row(href, ...cells) {
  return h(
    "a.row",
    { href },
    cells.map((cell) => h("span", cell)),
  );
}

/** "120 calls · 12 failed · 108 ok" */
export function tally(counts, noun, names = {}, kinds = OUTCOMES) {
  const parts = kinds.filter((outcome) => counts[outcome]).map(
    (outcome) => ` · ${number(counts[outcome])} ${names[outcome] ?? outcome}`,
  );
  return h("p.meta.tally", count(sum(Object.values(counts)), noun), parts);
}

const commandLine = (command) => command && h("div.command", h("code", "$ ", command));

function aboutCall({ command, line, explanation, reason, origin, later_deaths }) {
  const why = line ? h("code", line) : explanation;
  return [
    commandLine(command),
    why && h("div", reason && reason !== "unknown" && reasonBadge({ reason, origin }), why),
    later_deaths.map(({ cause }) => h("div.bad", `A child died after the call had ended: ${cause}`)),
  ];
}

/** `where` is false on the page of a rollout or a worker, which names it once. */
export function callList({ calls }, where = true) {
  if (!calls.length) return h("p.none", "No calls.");
  return list(
    where ? "calls" : "calls.here",
    ["Outcome", "Tool", where ? "Rollout or worker" : "", "Command, and why it failed", "Started", "Took"],
    calls.map((call) =>
      row(
        callLink(call),
        badge(call.outcome, call.cause),
        toolName(call.tool),
        where && workerName(call.rollout || call.worker),
        aboutCall(call),
        moment(call.start_ns),
        took(call),
      ),
    ),
  );
}

/** Where a failure was, if it was not simply a call's. */
export function placeOf({ kind, tool, after_call }) {
  if (after_call) return [toolName(tool), " ", h("i", "a child, after the call had ended")];
  if (kind === "call") return toolName(tool);
  return h("i", kind === "process" ? "a child, outside any call" : "outside any call");
}

export const failureLink = ({ call, worker }) => (call ? callLink(call) : workerLink(worker));

export function failureList({ failures }, where = true) {
  return list(
    where ? "instances" : "instances.here",
    [where ? "Rollout or worker" : "Reason", "Tool", "Cause", "Command and key line", "When"],
    failures.map((failure) =>
      row(
        failureLink(failure),
        where ? workerName(failure.rollout) : reasonBadge(failure),
        placeOf(failure),
        badge("failed", failure.cause),
        [commandLine(failure.command), h("div", h("code", failure.line))],
        moment(failure.time_ns),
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
        clipped(worker.service),
        [
          h("span.total", number(worker.calls)),
          worker.failed_calls > 0 && h("span.bad", `${number(worker.failed_calls)} failed`),
          worker.running_calls > 0 && h("span.busy", `${number(worker.running_calls)} running`),
          worker.cause && worker.outcome !== "failed" && h("span.bad", `child: ${worker.cause}`),
          worker.removed_calls > 0 && h("span.meta", `${number(worker.removed_calls)} more removed`),
        ],
        moment(worker.last_ns),
      ),
    ),
  );
}

export function rolloutList({ rollouts }) {
  if (!rollouts.length) return h("p.none", "No rollouts.");
  return list(
    "rollouts",
    ["Rollout", "Verdict", "Calls", "Started"],
    rollouts.map(({ id, label, span_id, verdict, why, reward, calls, start_ns }) =>
      row(
        rolloutLink(id, span_id),
        h("b", workerName(label)),
        [verdictBadge(verdict), " ", verdict === "valid" ? reward !== null && `reward ${reward}` : why],
        number(calls),
        moment(start_ns),
      ),
    ),
  );
}

/** A list from the endpoint `name` that grows on request. `filters` may change between updates. */
export function growingList(name, draw, filters, atFirst = ROWS_AT_FIRST) {
  const noted = `rows of ${name}`;
  let limit = history.state?.[noted] ?? atFirst;
  let asked = 0;
  let shownFor;
  const more = () => {
    limit = Math.min(limit * 4, MOST_ROWS);
    note({ [noted]: limit });
    element.update();
  };
  const element = region("div", (data) =>
    data
      ? [
          draw(data),
          data.more &&
            (limit < MOST_ROWS
              ? h("button.more", { onclick: more }, "Show more")
              : h("p.none", "There are more. Narrow the filters to see them.")),
        ]
      : h("p.none", "Waiting for the view to answer."),
  );
  element.update = async () => {
    const [mine, wanted] = [++asked, JSON.stringify(filters)];
    try {
      const data = await get(name, { ...filters, limit });
      if (mine !== asked) return data;
      shownFor = wanted;
      element.show(data);
      return data;
    } catch (error) {
      // The rows of other filters would pass for the answer.
      if (mine === asked && wanted !== shownFor) element.show(null);
      throw error;
    }
  };
  return element;
}

/** Controls that keep `filters` and the page's address up to date, and then call `changed`. */
export function controls(filters, changed) {
  const set = (name, value) => {
    filters[name] = value;
    remember({ [name]: value, at: "", line: "", find: "" });
    changed();
  };
  return {
    choice(name, all, values = []) {
      const select = h("select", { name, ariaLabel: name, onchange: () => set(name, select.value) });
      let offered;
      select.offer = (values) => {
        const choices = [...new Set([...values, filters[name]].filter(Boolean))];
        if (offered === (offered = JSON.stringify(choices))) return;
        const options = choices.map((value) => h("option", { value }, clipped(value)));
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

export const reasonsIn = (status) => status.reasons.map(({ reason }) => reason);

export function facts(title, attributes) {
  const pairs = Object.entries(attributes).map(([key, value]) => [
    h("dt", key),
    h("dd", typeof value === "string" ? value : JSON.stringify(value)),
  ]);
  return fold(title, false, title, h("dl.facts", pairs));
}
