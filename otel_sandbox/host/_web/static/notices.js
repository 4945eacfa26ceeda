// What stands above or in place of a page: loading, problems, what was removed, and the token's form.

import { fill, fold, h } from "./dom.js";
import { count, number } from "./format.js";
import { offerToken } from "./server.js";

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

export function whatIsWrong(error) {
  if (error.status !== 401) return "The view does not answer. Try again.";
  return error.message.includes("that is the send token")
    ? "That is the send token, which is for sandboxes. The read token is in the view's address."
    : "That is not this view's read token. Unless it was set, it is new at each start.";
}

/** People paste the whole address as often as the token. */
function tokenIn(pasted) {
  if (!/^https?:|[?&]token=/.test(pasted)) return pasted;
  return new URLSearchParams(pasted.split("?").at(-1)).get("token");
}

export function tokenForm(complaint, done) {
  const input = h("input", { type: "password", ariaLabel: "Read token", placeholder: "Read token" });
  const wrong = h("p.wrong", { role: "alert" }, complaint);
  const onsubmit = async (event) => {
    event.preventDefault();
    const token = tokenIn(input.value.trim());
    const problem = token ? await offerToken(token).catch(whatIsWrong) : "There is no token in that.";
    if (!problem) return done();
    fill(wrong, problem);
    input.select();
  };
  return h(
    "form.welcome",
    { onsubmit },
    h("h1", "This view needs its read token"),
    h("p", "Paste the address that the view printed when it started, or the token from it."),
    h("div.bar", input, h("button", "Open")),
    wrong,
  );
}
