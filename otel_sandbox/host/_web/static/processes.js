// A call's processes: on a timeline, and as the tree of a snapshot.

import { fold, h } from "./dom.js";
import { bytes, clipped, count, duration, moment, now, took } from "./format.js";
import { callLink } from "./server.js";

const DEEPEST_INDENT = 6;
const TRIGGERS = new Map([
  ["timeout", "as it timed out"],
  ["cancelled", "as it was cancelled"],
  ["stall", "after a long silence"],
]);

function indented(element, depth) {
  element.style.paddingLeft = `${Math.min(depth, DEEPEST_INDENT) * 0.9}em`;
  return element;
}

/** A provider's helpers are folded away, unless one has failed the call. */
export function timeline(call) {
  const isFolded = (child) => child.helper && !(child.outcome === "failed" && call.reason);
  const helpers = call.children.filter(isFolded);
  const others = call.children.filter((child) => !isFolded(child));
  const title = `${count(helpers.length, "helper command")} of the provider`;
  return [
    others.length > 0 && drawTimeline({ ...call, children: others }, "timeline"),
    helpers.length > 0 &&
      fold("helpers", false, title, drawTimeline({ ...call, children: helpers }, "helpers' times")),
  ];
}

function drawTimeline(call, name) {
  const spans = [{ ...call, name: call.tool, depth: 0 }, ...call.children];
  const endOf = (span) => span.end_ns ?? (call.outcome === "running" ? now() : span.start_ns);
  const start = Math.min(...spans.map((span) => span.start_ns));
  const end = Math.max(...spans.map(endOf), start + 1e3);
  const percent = (ns) => `${(100 * ns) / (end - start)}%`;
  const failed = call.children.filter((child) => child.outcome === "failed");
  const decisive =
    failed.find((child) => child.crashed) ??
    failed.findLast((child) => child.cause === call.cause) ??
    failed.at(-1);
  const rows = spans.map((span) => {
    const stretch = h(`span.stretch.${span.outcome}`);
    stretch.style.left = `min(${percent(span.start_ns - start)}, 100% - 3px)`;
    stretch.style.width = percent((span.end_ns ?? end) - span.start_ns);
    const href = callLink({ trace_id: call.trace_id, span_id: span.span_id });
    const name = h("span.name", span.is_call ? h("a", { href }, clipped(span.name)) : clipped(span.name));
    return h(
      span === decisive ? "div.child.decisive" : "div.child",
      indented(name, span.depth),
      h("span.track", stretch),
      h("span.took", took(span)),
      h(`span.note.${span.outcome}`, span.depth > 0 && ending(span)),
    );
  });
  const more = call.more_children && h("p.none", "There are more. Those that failed were chosen first.");
  return h("div.framed", h("div.timeline", { dataset: { name } }, rows, more));
}

export function showFailingChild(within) {
  const name = within.querySelector(".decisive .name");
  const pane = name?.closest(".timeline");
  if (!pane) return;
  const tops = [...pane.querySelectorAll(".name")].map((row) => row.offsetTop);
  pane.scrollTop = tops.find((top) => top >= name.offsetTop - pane.clientHeight / 2) - tops[0];
}

function ending({ cause, pid, memory, cpu, assumed, after_call }) {
  const notes = [
    after_call && "after the call",
    pid > 0 && `pid ${pid}`,
    memory > 0 && bytes(memory),
    cpu >= 0.1 && `CPU ${duration(cpu * 1e9)}`,
    assumed && "assumed to be this call's",
  ];
  return [cause && h("b", cause, " "), h("span.figures", notes.filter(Boolean).join(" · "))];
}

/** That of the failure comes first. Where none is marked so, `opensLatest` takes the latest for it. */
export function drawSnapshots(snapshots, opensLatest) {
  return snapshots.map((snapshot, index) =>
    drawSnapshot(snapshot, snapshot.decisive || (opensLatest && !index)),
  );
}

function drawSnapshot({ trigger, time_ns, sentence, processes, omitted }, isDecisive) {
  const title = isDecisive
    ? [h("b", "Where it was"), ` ${TRIGGERS.get(trigger) ?? ""}, at `, moment(time_ns)]
    : ["A snapshot at ", moment(time_ns), `: ${sentence}`];
  const more = omitted > 0 && h("p.meta", `${omitted} more are not listed.`);
  const content = h("div.snapshot", h("p", sentence), processes.map(drawProcess), more);
  return fold(`snapshot ${time_ns}`, isDecisive, title, content);
}

function drawProcess({ pid, name, depth, activity, cpu_time, memory, stuck, stacks }) {
  const figures = `pid ${pid} · CPU ${duration(cpu_time * 1e9)} · ${bytes(memory)}`;
  const head = h(
    "div.what",
    h("b", depth > 0 && h("span.meta", "└ "), name),
    h("span.activity", activity),
    h("span.meta", figures),
  );
  const threads = stacks.map(([thread, frames], index) =>
    fold(
      `stack ${pid} ${thread}`,
      stuck && index === 0,
      `${index ? `Thread ${thread}` : "Stack"}, innermost first (${count(frames.length, "frame")})`,
      h(
        "pre",
        frames.map(([name, file, line]) => h("div", name, h("span.meta", `  ${file}:${line}`))),
      ),
    ),
  );
  return indented(h(stuck ? "div.process.stuck" : "div.process", head, threads), depth);
}
