// The pages that list calls, workers, rollouts and all output, with their filters.

import { h, region } from "./dom.js";
import { growingList } from "./growing.js";
import {
  OUTCOMES,
  VERDICTS,
  WORKER_WORDS,
  callList,
  controls,
  reasonsIn,
  rolloutList,
  tally,
  workerList,
  workerName,
} from "./parts.js";
import { download, get, rolloutLink, workerLink } from "./server.js";
import { Terminal, jumpButtons } from "./terminal.js";

export function calls(_, filters) {
  const list = growingList("calls", (data) => [tally(data.counts, "call"), callList(data)], filters);
  const make = controls(filters, list.update);
  const [tools, reasons] = [make.choice("tool", "All tools"), make.choice("reason", "All reasons")];
  const bar = h(
    "div.bar",
    h("h1", "Calls"),
    ["cause", "origin", "fingerprint"].map(make.chip),
    make.choice("outcome", "All outcomes", OUTCOMES),
    reasons,
    tools,
    make.text("rollout", "Rollout"),
    make.text("worker", "Worker"),
    make.choice("order", "Newest first", ["oldest"], { oldest: "Oldest first" }),
  );
  return {
    title: "Calls",
    walks: filters,
    element: h("div", bar, list),
    update(status) {
      tools.offer(status.tools);
      reasons.offer(reasonsIn(status));
      return list.update();
    },
  };
}

export function workers(_, filters) {
  const list = growingList(
    "workers",
    (data) => [tally(data.counts, "worker", WORKER_WORDS), workerList(data)],
    filters,
  );
  const make = controls(filters, list.update);
  const bar = h(
    "div.bar",
    h("h1", "Workers"),
    make.chip("cause"),
    make.choice("outcome", "All outcomes", OUTCOMES, WORKER_WORDS),
    make.text("worker", "Worker"),
  );
  return { title: "Workers", element: h("div", bar, list), update: list.update };
}

export function rollouts(_, filters) {
  const list = growingList(
    "rollouts",
    (data) => [tally(data.counts, "rollout", {}, VERDICTS), rolloutList(data)],
    filters,
  );
  const make = controls(filters, list.update);
  const reasons = make.choice("reason", "All reasons");
  const bar = h(
    "div.bar",
    h("h1", "Rollouts"),
    ["decided", "fingerprint", "tool"].map(make.chip),
    make.choice("verdict", "All verdicts", VERDICTS),
    make.choice("origin", "All origins", ["environment", "workload", "unknown"]),
    reasons,
    make.text("rollout", "Rollout"),
  );
  return {
    title: "Rollouts",
    element: h("div", bar, list),
    update(status) {
      reasons.offer(reasonsIn(status));
      return list.update();
    },
  };
}

export function output(_, filters) {
  const terminal = new Terminal("search", filters);
  const found = region("div.found", drawFound);
  const find = async () => {
    const { q } = filters;
    if (q !== found.needle) found.show(null);
    found.needle = q;
    const data = q?.trim() ? await get("found", filters) : null;
    if (q === filters.q) found.show(data);
  };
  const make = controls(filters, () => Promise.all([terminal.toEnd(), find()]));
  const [tools, reasons] = [make.choice("tool", "All tools"), make.choice("reason", "All reasons")];
  const bar = h(
    "div.bar",
    make.text("q", "Search the text"),
    make.text("rollout", "Rollout"),
    make.text("worker", "Worker"),
    tools,
    make.choice("stream", "All streams", ["stdout", "stderr"]),
    make.choice("outcome", "All outcomes", OUTCOMES),
    reasons,
    make.chip("rollout_key"),
    jumpButtons(terminal, () => download({ ...filters, live: 1 })),
  );
  return {
    title: "Live output",
    walks: filters,
    element: h("div.fills", bar, found, terminal.element),
    update(status) {
      tools.offer(status.tools);
      reasons.offer(reasonsIn(status));
      const narrowed = Object.values(filters).some(Boolean);
      terminal.whenEmpty = narrowed
        ? "No line matches."
        : status.removed.lines
          ? "All output was removed to make room."
          : "No output yet.";
      return Promise.all([terminal.update(), find()]);
    },
  };
}

/** What a search finds apart from lines. */
function drawFound(found) {
  if (!found) return [];
  const names = (title, ids, link) =>
    ids.length > 0 &&
    h(
      "p.names",
      h("span.meta", title),
      ids.map((id) => h("a", { href: link(id) }, workerName(id))),
    );
  return [
    names("Rollouts", found.rollouts, (id) => rolloutLink({ id })),
    names("Workers", found.workers, workerLink),
    found.calls.length > 0 && [h("p.meta", "Calls whose page has this text"), callList(found)],
    found.more && h("p.meta", "More match. Narrow the search to see them."),
  ];
}
