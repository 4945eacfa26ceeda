// The page of one rollout: its verdict, and its steps in order.

import { fold, h, region } from "./dom.js";
import { count, moment, shortId, took } from "./format.js";
import { growingList } from "./growing.js";
import {
  callBadge,
  failureList,
  reasonBadge,
  toolName,
  verdictBadge,
  verdictTone,
  workerName,
} from "./parts.js";
import { drawSnapshots } from "./processes.js";
import { callLink, get, pageLink, rolloutLink, workerLink } from "./server.js";

const STEPS_AT_FIRST = 400;
const DEEPEST_INDENT = 6;
const PARTS = {
  setup: "Setup",
  grading: "Grading and clean-up",
  between: "The harness's own",
  helper: "The provider's helpers",
};

export function rollout([id], { span }) {
  const which = { rollout: id, span };
  const ending = region("div.summary", drawEnding);
  const steps = growingList("steps", drawSteps, which, STEPS_AT_FIRST);
  const toDeciding = () => {
    const step = steps.querySelector(".deciding");
    step?.scrollIntoView({ block: "nearest" });
    step?.focus({ preventScroll: true });
  };
  const verdict = region("div.verdict-line", drawVerdict);
  const title = region("div.summary", drawTitle);
  const page = {
    title: shortId(id),
    element: h("div.story", title, verdict, ending, steps),
    async update() {
      const [found] = await Promise.all([get("rollout", which), steps.update()]);
      page.walks = { rollout_key: found.key, order: "oldest" };
      for (const part of [title, verdict, ending]) part.show(found);
    },
    opened: toDeciding,
  };
  return page;
}

function drawTitle(rollout) {
  const { id, key, others, keywords, start_ns, end_ns, running } = rollout;
  const lasted = took({ start_ns, end_ns, outcome: running && "running" });
  const output = pageLink(["output"], { rollout: id, rollout_key: others.length > 0 && key });
  const settings = Object.entries(keywords).map(([key, value]) =>
    h("code.keyword", h("span.meta", `${key} `), typeof value === "string" ? value : JSON.stringify(value)),
  );
  const attempts = others.map((other) =>
    h("a", { href: rolloutLink(other) }, workerName(other.label), " ", verdictBadge(other)),
  );
  return [
    h(
      "div.title",
      h("h1", rollout.label),
      h(
        "p.meta",
        count(rollout.calls, "call"),
        rollout.failed > 0 && `, ${rollout.failed} failed`,
        rollout.removed_calls > 0 && `, ${rollout.removed_calls} not in the store`,
        [" · ", moment(start_ns)],
        lasted && [" · ", lasted],
        rollout.workers.map((id, i) => [
          i ? ", " : " · on ",
          h("a", { href: workerLink(id) }, workerName(id)),
        ]),
        [" · ", h("a", { href: output }, "all its output")],
      ),
    ),
    settings.length > 0 && h("p.names", settings),
    attempts.length > 0 && h("p.names.attempts", h("span.meta", "With the same id:"), attempts),
  ];
}

/** What happened to it outside its steps. */
function drawEnding(rollout) {
  const isCutShort = rollout.verdict !== "valid";
  return [
    rollout.traceback
      ? fold(
          "traceback",
          isCutShort,
          "The error that it raised",
          h("pre.traceback", rollout.traceback.trimEnd()),
        )
      : rollout.error && !rollout.why.startsWith(rollout.error) && h("p.cause.failed", rollout.error),
    rollout.deaths.length > 0 && failureList({ failures: rollout.deaths }, false),
    drawSnapshots(rollout.snapshots, isCutShort),
  ];
}

/** It stays in view while the steps scroll. */
function drawVerdict(rollout) {
  const { why, reward, rerun, verdict } = rollout;
  const isSuperseded = !rerun && ["invalid", "suspect"].includes(verdict);
  return h(
    `div.${verdictTone(rollout)}`,
    verdictBadge(rollout),
    h("p", why, isSuperseded && " A later attempt is valid, so it needs no rerun."),
    reward !== null && h("span.reward", h("span.meta", "Reward "), h("b", String(reward))),
  );
}

function drawSteps({ steps }) {
  if (!steps.length) return h("p.none", "No call or command of it is here.");
  const runs = [];
  for (const step of steps) {
    if (runs.at(-1)?.[0].part === step.part) runs.at(-1).push(step);
    else runs.push([step]);
  }
  return h(
    "div.steps",
    runs.map((run) => (run[0].part ? folded(run) : run.map(drawStep))),
  );
}

function folded(run) {
  const failed = run.filter((step) => step.reason).length;
  const title = [
    h("b", PARTS[run[0].part]),
    ` · ${count(run.length, "command")}`,
    failed > 0 && `, ${failed} failed`,
  ];
  const hasDecided = run.some((step) => step.decided);
  return fold(`${run[0].span_id} ${hasDecided}`, hasDecided, title, run.map(drawStep));
}

function drawStep(step) {
  const { command, key_lines, reason, decided } = step;
  const lines = key_lines.map(({ text, explains }) => h(explains ? "span.explains" : "span", text || " "));
  const what = h("div.what", toolName(step.tool), command && h("code", { title: command }, command));
  const why = h(
    "div.about",
    decided && h("b.decided", "This decided the verdict"),
    reason && reason !== "unknown" && reasonBadge(step),
    reason && !key_lines.some(({ text }) => text.includes(step.line)) && h("span.meta", step.line),
    !reason && step.line && h("code.meta", step.line),
    step.later_deaths.map(({ cause }) => h("span.bad", `A child died after the call had ended: ${cause}`)),
  );
  const body = h("div.body", what, why.hasChildNodes() && why, lines.length > 0 && h("pre", lines));
  body.style.paddingLeft = `${Math.min(step.depth, DEEPEST_INDENT) * 1.4}em`;
  return h(
    `a.row.step.${decided ? "deciding" : ""}.${step.depth ? "nested" : ""}`,
    { href: callLink(step) },
    h("span", callBadge(step)),
    body,
    h("span.took", took(step)),
  );
}
