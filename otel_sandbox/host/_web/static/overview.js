// The first page: which results to trust, why not the others, what to mend, and then the failures.

import { h, region } from "./dom.js";
import { failuresByReason } from "./failures.js";
import { count, number, saysTheSame, sum } from "./format.js";
import { growingList } from "./growing.js";
import { VERDICTS, callList, hiddenBadge, reasonBadge, verdictTone, workerName } from "./parts.js";
import { get, groupLink, pageLink, rolloutLink, save } from "./server.js";

const CARDS_AT_FIRST = 6;
const CALLS_AT_FIRST = 10;
const MEANINGS = {
  valid: "The result stands",
  suspect: "The result is in doubt",
  invalid: "There is no usable result",
  unknown: "Running, or its end is not here",
};

export function overview(_, filters) {
  const headline = region("div", drawHeadline);
  const causes = growingList("causes", drawCauses, {}, CARDS_AT_FIRST);
  const lacking = growingList("lacking", drawLacking, {}, CARDS_AT_FIRST);
  const running = growingList("calls", callList, { outcome: "running" }, CALLS_AT_FIRST, "running");
  const latest = growingList("calls", callList, {}, CALLS_AT_FIRST);
  const failures = failuresByReason(filters);
  const toRerun = h("span.meta");
  const section = (name, title, more, list) =>
    h(
      `section.${name}`,
      { hidden: true },
      h("div.bar", h("div.heading", h("h2", title), more[0]), more.slice(1)),
      list,
    );
  const sections = {
    causes: section("rerun", "To rerun", [toRerun, ...rerunButtons()], causes),
    lacking: section("image", "Check the image", [h("span.meta", "missing in several tasks")], lacking),
    failures: failures.element,
    running: section("now", "Running now", [], running),
    latest: section("latest", "Latest calls", [], latest),
  };
  return {
    title: "Overview",
    walks: filters,
    element: h("div", headline, Object.values(sections)),
    async update(status) {
      const hasFailures = status.reasons.length > 0;
      const showsLatest = !hasFailures && !status.calls.running && Object.keys(status.calls).length > 0;
      const [scores, { total }, missing] = await Promise.all([
        get("verdicts"),
        causes.update(),
        lacking.update(),
        failures.update(status),
        status.calls.running && running.update(),
        showsLatest && latest.update(),
      ]);
      headline.show({ ...status, ...scores });
      const replaced = (scores.verdicts.invalid ?? 0) + (scores.verdicts.suspect ?? 0) - total;
      const retried = replaced > 0 ? ` · ${number(replaced)} replaced by a valid attempt` : "";
      toRerun.textContent = count(total, "rollout") + retried;
      sections.causes.hidden = !total && !retried;
      sections.lacking.hidden = !missing.lacking.length;
      sections.failures.hidden = !hasFailures;
      sections.running.hidden = !status.calls.running;
      sections.latest.hidden = !showsLatest;
    },
  };
}

function rerunButtons() {
  const said = h("span.meta", { role: "status" });
  async function copyIds() {
    const { rollouts } = await get("rerun");
    const ids = new Set(rollouts.map(({ id }) => id));
    const withTasks = new Set(rollouts.map(({ id, task }) => `${id}\t${task ?? ""}`));
    const needsTasks = withTasks.size > ids.size;
    await copy([...(needsTasks ? withTasks : ids)].join("\n"));
    said.textContent = `Copied ${count(withTasks.size, "id")}${needsTasks ? ", each with its task" : ""}`;
  }
  async function download() {
    const lines = (await get("rerun")).rollouts.map((rollout) => `${JSON.stringify(rollout)}\n`);
    save(new Blob(lines), "rerun.jsonl");
  }
  return [
    said,
    h("button", { onclick: copyIds, title: "All of them, one a line" }, "Copy ids"),
    h(
      "button",
      { onclick: download, dataset: { key: "d" }, title: "With tasks and reasons (d)" },
      "Download",
    ),
  ];
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page that comes from another machine over plain HTTP has only the old way.
  const put = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  addEventListener("copy", put, { once: true });
  document.execCommand("copy");
}

function drawHeadline(status) {
  const { calls, workers, verdicts, named, reasons, removed, loading, dropped } = status;
  if (!workers && loading) return h("div.welcome", h("h1", "Loading…"));
  if (!workers && status.problem_count)
    return h("div.welcome", h("h1", "Nothing could be loaded"), h("p", "The reason is above."));
  if (!workers && !removed.workers) return welcome(status.needs_token);
  const [rollouts, allCalls] = [verdicts, calls].map((counts) => sum(Object.values(counts)));
  const tally = ["failed", "running", "unknown"]
    .filter((outcome) => calls[outcome])
    .map((outcome) => [
      " · ",
      h("a", { href: pageLink(["calls"], { outcome }) }, `${number(calls[outcome])} ${outcome}`),
    ]);
  const isWhole =
    allCalls && !(loading || removed.failures || dropped.spans || dropped.failed || status.problem_count);
  const lacks = (dropped.spans || dropped.failed) > 0;
  return [
    h(
      "div.title",
      h("h1", rollouts ? count(rollouts, "rollout") : count(workers, "worker")),
      h(
        "p.meta",
        h("a", { href: pageLink(["calls"]) }, count(allCalls, "call")),
        tally,
        !reasons.length && (isWhole ? " · no failures" : " · no failure among what was seen"),
        rollouts > 0 && !named && " · each worker counts as one rollout",
      ),
    ),
    lacks &&
      h(
        "p.notice.gone",
        `Sandboxes dropped ${count(dropped.spans, "span")}, with ${count(dropped.failed, "failed call")}.`,
        " Those are not counted here.",
      ),
    rollouts > 0 && drawScores(status, rollouts),
  ];
}

function drawScores({ verdicts, mean_reward, mean_valid_reward, rewarded }, total) {
  const tiles = VERDICTS.filter((verdict) => verdicts[verdict] || verdict !== "unknown").map((verdict) =>
    h(
      `a.score.${verdicts[verdict] ? verdictTone({ verdict }) : "neutral"}`,
      { href: pageLink(["rollouts"], { verdict }) },
      h("span.figure", h("span.count", number(verdicts[verdict] ?? 0)), " ", h("b", verdict)),
      h("span.meta", MEANINGS[verdict]),
    ),
  );
  const mean = (reward) => String(Number(reward.toPrecision(3)));
  const reward =
    mean_reward !== null &&
    h(
      "div.score.mean",
      h("span.figure", h("span.count", mean(mean_reward)), " ", h("b", "mean reward")),
      h(
        "span.meta",
        mean_valid_reward === null ? "None is valid" : `${mean(mean_valid_reward)} over the valid`,
      ),
      rewarded < total && h("span.meta", `${number(total - rewarded)} with no reward left out`),
    );
  const shares = VERDICTS.filter((verdict) => verdicts[verdict]).map((verdict) => {
    const share = h(`span.${verdictTone({ verdict })}`);
    share.style.flexGrow = (100 * verdicts[verdict]) / total;
    return share;
  });
  return h("div.scores", h("div.tiles", tiles, reward), h("div.shares", { ariaHidden: "true" }, shares));
}

function drawCauses({ causes }) {
  return causes.length > 0 && h("div.cards", causes.map(drawCause));
}

function drawCause({ verdict, fingerprint, reason, why, example, total, first }) {
  const all = pageLink(["rollouts"], { verdict, decided: fingerprint });
  const names = first.map((rollout) => h("a", { href: rolloutLink(rollout) }, workerName(rollout.label)));
  const more = total > first.length && h("a", { href: all }, `and ${number(total - first.length)} more`);
  return h(
    `article.card.${verdictTone({ verdict })}`,
    h(
      "a.lead",
      { href: total > 1 ? all : rolloutLink(first[0]) },
      h("span.count", number(total)),
      h(
        "div.why",
        h(
          "div.what",
          h("b.word", verdict),
          h("code", reason),
          !(example && saysTheSame(why, example)) && h("span", why),
        ),
        example && h("pre", example),
      ),
    ),
    h("p.names", names, more),
  );
}

function drawLacking({ lacking }) {
  const cards = lacking.map((lack) =>
    h(
      "article.card.environment",
      h(
        "a.lead",
        { href: groupLink(lack.fingerprint) },
        h("span.count", number(lack.tasks), h("small", "tasks")),
        h("div.why", h("pre", lack.line)),
        h("div.what", hiddenBadge(lack), reasonBadge(lack)),
      ),
    ),
  );
  return h("div.cards", cards);
}

function welcome(needsToken) {
  const commands = [
    `export OTEL_EXPORTER_OTLP_ENDPOINT=${location.origin}`,
    "export OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf",
    needsToken && "export OTEL_EXPORTER_OTLP_HEADERS=authorization=Bearer%20SEND_TOKEN",
    "otel-sandbox run --tool hello -- sh -c 'echo hello; exit 3'",
  ];
  return h(
    "div.welcome",
    h("h1", "Nothing has arrived yet"),
    h("p", "Point a worker at this view. The page fills as records arrive."),
    h("pre", commands.filter(Boolean).join("\n")),
    needsToken && h("p", "The view printed the send token when it started."),
    h("p", "A Python worker needs the same variables, and one call at its start:"),
    h("pre", "import otel_sandbox\notel_sandbox.install()"),
    h("p", "To read journals or exported files, name their folder:"),
    h("pre", "otel-sandbox view DIR"),
  );
}
