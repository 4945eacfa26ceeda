// Pieces that several pages share.

import { fill, fold, h } from "./dom.js";
import { clipped, count, moment, number, saysTheSame, shortId, sum, took } from "./format.js";
import { callLink, remember, rolloutLink, workerLink } from "./server.js";

const TYPING_PAUSE_MS = 200;
const ID_LETTERS = 120;
const CHIP_WORDS = { decided: "to rerun, for one cause", rollout_key: "one attempt" };

export const OUTCOMES = ["failed", "running", "ok", "unknown"];

export const VERDICTS = ["valid", "suspect", "invalid", "unknown"];
const VERDICT_TONES = { valid: "ok", suspect: "unknown", invalid: "failed", unknown: "neutral" };

export const WORKER_WORDS = { ok: "exited", unknown: "ended" };

export const verdictTone = ({ verdict, running }) => (running ? "running" : VERDICT_TONES[verdict]);
export const verdictBadge = (rollout) =>
  badge(verdictTone(rollout), rollout.running ? "running" : rollout.verdict);
export const badge = (outcome, cause) => h(`span.badge.${outcome}`, cause || outcome);
export const hiddenBadge = ({ hidden }) =>
  hidden &&
  h("span.badge.unknown", { title: "It ended well, but its output ends in a failure" }, "hidden failure");
export const callBadge = (call) => hiddenBadge(call) || badge(call.outcome, call.cause);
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
  const parts = kinds
    .filter((outcome) => counts[outcome])
    .map((outcome) => ` · ${number(counts[outcome])} ${names[outcome] ?? outcome}`);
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

export function callList({ calls }) {
  if (!calls.length) return h("p.none", "No calls.");
  return list(
    "calls",
    ["Outcome", "Tool", "Rollout or worker", "Command, and why it failed", "Started", "Took"],
    calls.map((call) =>
      row(
        callLink(call),
        callBadge(call),
        toolName(call.tool),
        workerName(call.rollout || call.worker),
        aboutCall(call),
        moment(call.start_ns),
        took(call),
      ),
    ),
  );
}

const OUTSIDE_CALLS = {
  process: "a child, outside any call",
  command: "a command, outside any call",
  rollout: "the rollout, outside any call",
  worker: "the worker, outside any call",
};

/** Where a failure was, if it was not simply a call's. */
export function placeOf({ kind, tool, after_call }) {
  if (after_call) return [toolName(tool), " ", h("i", "a child, after the call had ended")];
  if (kind === "call") return toolName(tool);
  return h("i", OUTSIDE_CALLS[kind]);
}

function failureLink({ kind, call, worker, rollout, span_id }) {
  if (kind === "rollout") return rolloutLink({ id: rollout, span_id });
  return call ? callLink(call) : workerLink(worker);
}

export function failureList({ failures }, where = true) {
  return list(
    where ? "instances" : "instances.here",
    [where ? "Rollout or worker" : "Reason", "Tool", "Cause", "Command and key line", "When"],
    failures.map((failure) =>
      row(
        failureLink(failure),
        where ? workerName(failure.rollout) : reasonBadge(failure),
        placeOf(failure),
        hiddenBadge(failure) || badge("failed", failure.cause),
        [commandLine(failure.command), h("div", h("code", failure.line))],
        moment(failure.time_ns),
      ),
    ),
  );
}

export function workerBadge({ outcome, cause }) {
  const label = outcome === "failed" ? cause : WORKER_WORDS[outcome];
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
    ["Verdict", "Rollout", "Why", "Reward", "Calls", "Started"],
    rollouts.map((rollout) =>
      row(
        rolloutLink(rollout),
        verdictBadge(rollout),
        h("b", workerName(rollout.label)),
        [
          h(rollout.verdict === "valid" ? "div.meta" : "div", rollout.why),
          !saysTheSame(rollout.why, rollout.example) && h("div.meta", h("code", rollout.example)),
        ],
        rollout.reward !== null && h("span.reward", String(Number(rollout.reward.toPrecision(3)))),
        [
          h("span.total", number(rollout.calls)),
          rollout.failed > 0 && h("span.meta", `${number(rollout.failed)} failed`),
        ],
        moment(rollout.start_ns),
      ),
    ),
  );
}

/** Controls that keep `filters` and the page's address up to date, and then call `changed`. */
export function controls(filters, changed) {
  const set = (name, value) => {
    filters[name] = value;
    remember({ [name]: value, at: "", line: "", find: "", index: "", hit: "" });
    changed();
  };
  return {
    choice(name, all, values = [], words = {}) {
      const select = h("select", { name, ariaLabel: name, onchange: () => set(name, select.value) });
      let offered;
      select.offer = (values) => {
        const choices = [...new Set([...values, filters[name]].filter(Boolean))];
        if (offered === (offered = JSON.stringify(choices))) return;
        const options = choices.map((value) => h("option", { value }, clipped(words[value] ?? value)));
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
    /** Buttons of which at most one is pressed, each with a count. */
    toggles(name, words) {
      const buttons = Object.entries(words).map(([value, word]) =>
        h(`button.${tone(value)}`, { value, onclick: () => press(value) }, word, " ", h("b")),
      );
      const mark = () => buttons.forEach((button) => (button.ariaPressed = filters[name] === button.value));
      const press = (value) => {
        set(name, filters[name] === value ? "" : value);
        mark();
      };
      mark();
      const count = (of) => buttons.forEach((button) => fill(button.lastChild, number(of(button.value))));
      return Object.assign(h("div.toggles", { role: "group", ariaLabel: name }, buttons), { count });
    },
    /** A filter that only a link sets. */
    chip(name) {
      const remove = () => {
        const controls = [...chip.parentElement.querySelectorAll("button, select, input")];
        controls[controls.indexOf(chip) + 1]?.focus();
        chip.remove();
        set(name, "");
      };
      const words = CHIP_WORDS[name] ?? `${name}: ${filters[name]}`;
      const chip = h("button.chip", { onclick: remove, title: "Remove" }, `${words} ×`);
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
