// What every page says about the store: loading, what could not be read, and what was removed.

import { fold, h } from "./dom.js";
import { count, number } from "./format.js";

const LISTED_AT_ONCE = 3;

export function drawNotices({ loading, problems, problem_count, removed }) {
  return [
    loading && drawLoading(...loading),
    problem_count > 0 && drawProblems(problems, problem_count),
    drawRemoved(removed),
  ];
}

function drawLoading(done, total) {
  const bar = h("progress", done ? { max: total, value: done } : {});
  const how = total > 1 ? `${number(done)} of ${number(total)} journals and files read` : "reading";
  return h("p.notice.loading", { role: "status" }, bar, `Loading: ${how}. Counts will still rise.`);
}

function drawProblems(problems, total) {
  const more = total > problems.length && h("li", `and ${number(total - problems.length)} more`);
  const list = h(
    "ul",
    problems.map((problem) => h("li", problem)),
    more,
  );
  return h(
    "div.notice.problems",
    fold("problems", total <= LISTED_AT_ONCE, `${count(total, "thing")} could not be read`, list),
  );
}

function drawRemoved({ lines, calls, failures, workers, rollouts }) {
  const some = Object.entries({
    line: lines,
    call: calls,
    worker: workers,
    failure: failures,
    verdict: rollouts,
  })
    .filter(([, n]) => n > 0)
    .map(([noun, n]) => count(n, noun));
  const spared = failures ? "" : " No failure was.";
  const sentence = `Removed to stay within the size limit, oldest first: ${some.join(", ")}.${spared}`;
  return some.length > 0 && h("p.notice.removed", sentence);
}
