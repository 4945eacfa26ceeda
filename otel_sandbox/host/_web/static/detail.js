// The pages of one call and of one worker.

import { h, region } from "./dom.js";
import { bytes, count, duration, moment, now, shortId, took } from "./format.js";
import { badge, callList, controls, facts, growingList, workerBadge, workerName } from "./parts.js";
import { callLink, download, get, pageLink, workerLink } from "./server.js";
import { Terminal, jumpButtons } from "./terminal.js";

export function call([trace, span], parameters) {
  const head = region("div.summary", drawCall);
  const pane = outputPane("Output", { trace, span }, parameters, "No output has arrived.");
  const page = {
    element: h("div.fills", head, pane.parts),
    async update() {
      const found = await get("call", { trace, span });
      page.title = `${found.tool}: ${found.cause || found.outcome}`;
      head.show(found);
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
    element: h("div.fills", head, calls, pane.parts),
    async update() {
      const [found] = await Promise.all([get("worker", { worker: id }), calls.update()]);
      head.show(found);
      calls.hidden = !found.calls;
      await pane.update(found);
    },
  };
}

function outputPane(title, owner, { q, stream, at }, whenEmpty) {
  const filters = { ...owner, q, stream };
  const terminal = new Terminal("output", filters, whenEmpty);
  const make = controls(filters, () => terminal.toEnd());
  const state = region("span.completeness", drawCompleteness);
  const save = () => download({ ...owner, stream: filters.stream });
  const bar = h(
    "div.bar",
    h("div.heading", h("h2", title), state),
    make.text("q", "Search this output"),
    make.choice("stream", "All streams", ["stdout", "stderr"]),
    jumpButtons(terminal),
    h("button", { dataset: { key: "d" }, title: "As text (d)", onclick: save }, "Download"),
  );
  let opened = false;
  return {
    parts: [bar, terminal.element],
    async update({ completeness, outcome }) {
      state.show({ ...completeness, running: outcome === "running" });
      await (at && !opened ? terminal.toRecord(at) : terminal.update());
      opened = true;
    },
  };
}

function drawCompleteness({ lines, missing, uncounted_gap, complete, running }) {
  const total = h("span.meta", count(lines, "line"));
  if (missing || uncounted_gap) {
    const some = missing ? `${uncounted_gap ? "at least " : ""}${count(missing, "line")}` : "lines";
    return [total, badge("unknown", `${some} missing`)];
  }
  if (running) return [total, badge("running", "live")];
  if (!complete) return [total, badge("unknown", "more may come")];
  return [total, lines > 0 && badge("ok", "complete")];
}

function drawCall(call) {
  const { outer, traceback, completeness } = call;
  return [
    h(
      "div.title",
      h("h1", call.tool, " ", badge(call.outcome, call.cause)),
      h(
        "p.meta",
        h("a", { href: workerLink(call.worker) }, workerName(call.worker)),
        outer && [" · inside ", h("a", { href: callLink(outer) }, outer.tool)],
        [" · ", moment(call.start_ns)],
        took(call) && [" · ", took(call)],
      ),
    ),
    call.explanation && h(`p.cause.${call.outcome}`, call.explanation),
    call.children.length > 0 && timeline(call),
    call.tails.filter((tail) => !(tail.sure && completeness.complete)).map((tail) => drawTail(tail, completeness)),
    h(
      "div.folds",
      traceback && h("details", h("summary", "Traceback of the call"), h("pre", traceback)),
      facts("Attributes", { trace_id: call.trace_id, span_id: call.span_id, ...call.attributes }),
    ),
  ];
}

function drawTail({ stream, sure, text }, { lines }) {
  const title = sure
    ? `The end of ${stream}, as its span recorded it`
    : `The end of the worker's ${stream}. Calls overlapped, so it may be another call's`;
  return h("details", { open: !sure || !lines }, h("summary", title), h("pre", text.trimEnd()));
}

function timeline(call) {
  const spans = [{ ...call, name: call.tool }, ...call.children];
  const endOf = (span) => span.end_ns ?? (call.outcome === "running" ? now() : span.start_ns);
  const start = Math.min(...spans.map((span) => span.start_ns));
  const end = Math.max(...spans.map(endOf), start + 1e3);
  const percent = (ns) => `${(100 * ns) / (end - start)}%`;
  const depths = new Map([[call.span_id, 0]]);
  const rows = spans.map((span, index) => {
    const depth = index && (depths.get(span.parent_id) ?? 0) + 1;
    depths.set(span.span_id, depth);
    const stretch = h(`span.stretch.${span.outcome}`);
    stretch.style.left = `min(${percent(span.start_ns - start)}, 100% - 3px)`;
    stretch.style.width = percent((span.end_ns ?? end) - span.start_ns);
    const href = callLink({ trace_id: call.trace_id, span_id: span.span_id });
    const name = h("span.name", span.is_call ? h("a", { href }, span.name) : span.name);
    name.style.paddingLeft = `${Math.min(depth, 5) * 0.9}em`;
    const note = h(`span.note.${span.outcome}`, index > 0 && ending(span));
    return h("div.child", name, h("span.track", stretch), h("span.took", took(span)), note);
  });
  const more = call.more_children && h("p.none", "There are more. Those that failed were chosen first.");
  return h("div.timeline", rows, more);
}

function ending({ cause, pid, memory, cpu, assumed }) {
  const notes = [
    pid > 0 && `pid ${pid}`,
    memory > 0 && bytes(memory),
    cpu >= 0.1 && `CPU ${duration(cpu * 1e9)}`,
    assumed && "assumed to be this call's",
  ];
  return [cause && h("b", cause, " "), h("span.figures", notes.filter(Boolean).join(" · "))];
}

function drawWorker(worker) {
  const only = { worker: worker.id };
  return [
    h(
      "div.title",
      h("h1", worker.id, " ", workerBadge(worker)),
      h(
        "p.meta",
        worker.service && [worker.service, " · "],
        h("a", { href: pageLink(["calls"], only) }, count(worker.calls, "call")),
        [" · ", h("a", { href: pageLink(["output"], only) }, "all its output")],
        [" · last heard ", moment(worker.last_ns)],
      ),
    ),
    (worker.cause || worker.outcome === "failed") && h("p.cause.failed", worker.explanation),
    h("div.folds", facts("Resource", worker.resource)),
  ];
}
