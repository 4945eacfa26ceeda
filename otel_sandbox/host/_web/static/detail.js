// The pages of one call and of one worker.

import { fold, h, region } from "./dom.js";
import { clipped, count, duration, moment, shortId, took } from "./format.js";
import { growingList } from "./growing.js";
import { outputPane } from "./pane.js";
import { callBadge, callList, facts, failureList, reasonBadge, workerBadge, workerName } from "./parts.js";
import { drawSnapshots, showFailingChild, timeline } from "./processes.js";
import { callLink, get, groupLink, pageLink, rolloutLink, workerLink } from "./server.js";

export function call([trace, span], parameters) {
  const head = region("div.summary", drawCall);
  const pane = outputPane("Output", { trace, span }, parameters, "No output has arrived.");
  let cause;
  const page = {
    element: h("div.fills", head, pane.parts),
    async update() {
      const found = await get("call", { trace, span });
      page.title = `${found.tool}: ${found.cause || found.outcome}`;
      head.show(found);
      // Once for each new failure, so that a reader who scrolls the timeline is left in peace.
      if (cause !== (cause = `${found.cause} ${found.later_deaths.length} ${found.key_lines.length}`)) {
        showFailingChild(head);
        showExplainingLine(head);
      }
      await pane.update(found);
    },
  };
  return page;
}

export function worker([id], parameters) {
  const head = region("div.summary", drawWorker);
  const calls = growingList("calls", callList, { worker: id }, 8);
  const pane = outputPane("Output outside calls", { worker: id }, parameters, "None has arrived.");
  return {
    title: shortId(id),
    walks: { worker: id },
    opened: () => showExplainingLine(head),
    element: h("div.fills", head, calls, pane.parts),
    async update() {
      const [found] = await Promise.all([get("worker", { worker: id }), calls.update()]);
      head.show(found);
      calls.hidden = !found.calls;
      await pane.update(found);
    },
  };
}

function showExplainingLine(within) {
  const line = within.querySelector(".explains");
  const box = line?.parentElement;
  if (box) box.scrollTop = line.offsetTop - (box.clientHeight - line.offsetHeight) / 2;
}

function drawCall(call) {
  const { outer, traceback, completeness } = call;
  const hasKeyLines = call.key_lines.length > 0;
  return [
    h(
      "div.title",
      h("h1", clipped(call.tool, 120), " ", callBadge(call)),
      h(
        "p.meta",
        call.in_rollout && [
          h("a", { href: rolloutLink(call.in_rollout) }, h("span.rollout", shortId(call.in_rollout.label))),
          " · on ",
        ],
        h("a", { href: workerLink(call.worker) }, workerName(call.worker)),
        outer && [" · inside ", h("a", { href: callLink(outer) }, clipped(outer.tool))],
        [" · ", moment(call.start_ns)],
        took(call) && [" · ", took(call)],
      ),
    ),
    call.command && h("pre.command", { dataset: { name: "command" } }, h("span.prompt", "$ "), call.command),
    call.explanation && h(`p.cause.${call.outcome}`, { dataset: { name: "cause" } }, call.explanation),
    call.hidden && h("p.cause.unknown", "It ended well, but its output ends in a failure."),
    call.reason && drawReason(call, call.alike),
    call.later_deaths.map(({ message, time_ns }) =>
      h(
        "p.later.unknown",
        h("b", `A child died ${duration(time_ns - call.end_ns)} after this call had ended. `),
        message,
      ),
    ),
    hasKeyLines && drawKeyLines(call.key_lines, (at) => callLink(call, at)),
    drawSnapshots(call.snapshots, false),
    timeline(call),
    call.tails
      .filter((tail) => !(tail.sure && completeness.complete))
      .map((tail) => drawTail(tail, !tail.sure || !(completeness.lines || hasKeyLines))),
    h(
      "div.folds",
      traceback && fold("traceback", false, "Traceback of the call", h("pre", traceback)),
      facts("Attributes", { trace_id: call.trace_id, span_id: call.span_id, ...call.attributes }),
    ),
  ];
}

function drawReason(why, alike) {
  const group = h(
    "a",
    { href: groupLink(why.fingerprint) },
    alike > 1 ? `${count(alike, "failure")} like this` : "Its group",
  );
  return h("p.meta.why", reasonBadge(why), ` Origin: ${why.origin}`, alike !== 0 && [" · ", group]);
}

function drawKeyLines(lines, link) {
  const rows = lines.map(({ text, quoted, explains }, index) =>
    quoted
      ? h(
          explains ? "a.explains" : "a",
          { href: link({ find: quoted, index }), title: "Show in the output" },
          text,
        )
      : h("span.cut", text || " "),
  );
  return h("div.key-lines", h("h2", "Key lines"), h("pre", { dataset: { name: "key lines" } }, rows));
}

function drawTail({ stream, sure, text }, open) {
  const title = sure
    ? `The end of ${stream}, as its span recorded it`
    : `The end of the worker's ${stream}. Calls overlapped, so it may be another call's`;
  return fold(title, open, title, h("pre", text.trimEnd()));
}

function drawWorker(worker) {
  const only = { worker: worker.id };
  const [failure] = worker.failures;
  const own = failure?.kind === "worker";
  return [
    h(
      "div.title",
      h("h1", worker.id, " ", workerBadge(worker)),
      h(
        "p.meta",
        worker.service && [clipped(worker.service), " · "],
        h("a", { href: pageLink(["calls"], only) }, count(worker.calls, "call")),
        worker.removed_calls > 0 && `, and ${worker.removed_calls} more that were removed to make room`,
        [" · ", h("a", { href: pageLink(["output"], only) }, "all its output")],
        [" · last heard ", moment(worker.last_ns)],
      ),
    ),
    (worker.cause || worker.outcome === "failed") && h("p.cause.failed", worker.explanation),
    own && drawReason(failure),
    own && worker.key_lines.length > 0 && drawKeyLines(worker.key_lines, (at) => workerLink(worker.id, at)),
    worker.failures.length > own && failureList({ failures: worker.failures.slice(own) }, false),
    drawSnapshots(worker.snapshots, worker.outcome !== "ok"),
    h("div.folds", facts("Resource", worker.resource)),
  ];
}
