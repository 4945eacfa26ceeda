// The first page: failures by tool and cause, then what is running, then the workers.

import { h, region } from "./dom.js";
import { count, moment, number } from "./format.js";
import { badge, callList, gist, growingList, row, workerList, workerName } from "./parts.js";
import { callLink, get, pageLink, workerLink } from "./server.js";

export function overview() {
  const headline = region("div", drawHeadline);
  const groups = region("div.groups", ({ groups, more }) => [
    groups.map(drawGroup),
    more && h("a.more", { href: pageLink(["calls"], { outcome: "failed" }) }, "All failed calls"),
  ]);
  const running = growingList("calls", callList, { outcome: "running" }, 10);
  const workers = growingList("workers", workerList, {}, 25);
  const runningSection = h("section", { hidden: true }, h("h2", "Running now"), running);
  const workerSection = h("section", { hidden: true }, h("h2", "Workers"), workers);
  return {
    title: "Failures",
    element: h("div", headline, groups, runningSection, workerSection),
    async update(status) {
      const [failures] = await Promise.all([get("failures"), running.update(), workers.update()]);
      headline.show(status);
      groups.show(failures);
      runningSection.hidden = !status.calls.running;
      workerSection.hidden = !status.workers;
    },
  };
}

function drawHeadline({ calls, workers, troubled_workers, worker_failures, needs_token }) {
  if (!workers) return welcome(needs_token);
  const failures = (calls.failed ?? 0) + worker_failures;
  const total = Object.values(calls).reduce((sum, n) => sum + n, 0);
  const tally = ["failed", "running", "ok", "unknown"]
    .filter((outcome) => calls[outcome])
    .map((outcome) => [
      " · ",
      h("a", { href: pageLink(["calls"], { outcome }) }, `${number(calls[outcome])} ${outcome}`),
    ]);
  const title = failures
    ? `${count(failures, "failure")} in ${number(troubled_workers)} of ${count(workers, "worker")}`
    : `No failures in ${count(workers, "worker")}`;
  const outside = worker_failures > 0 && ` · ${count(worker_failures, "failure")} outside calls`;
  return h("div.title", h("h1", title), h("p.meta", count(total, "tool call"), tally, outside));
}

function drawGroup({ kind, tool, cause, count: size, examples }) {
  const link = (example) => (kind === "call" ? callLink(example) : workerLink(example.worker));
  const all =
    kind === "call"
      ? pageLink(["calls"], { tool, cause, outcome: "failed" })
      : pageLink(["workers"], { cause });
  // The newest that said anything stands for the group.
  const first = examples.find((example) => example.last_words.length) ?? examples[0];
  const others = examples.filter((example) => example !== first);
  return h(
    "article.group",
    h(
      "a.lead",
      { href: link(first) },
      h(
        "div.what",
        h("span.count", `${number(size)}×`),
        h("h2", tool ?? h("i", "outside any call")),
        badge("failed", cause),
        h("span.where", workerName(first.worker), moment(first.end_ns ?? first.start_ns)),
      ),
      h("p", first.explanation),
      first.last_words.length > 0 && h("pre", first.last_words.map((text) => h("div", text))),
      first.unsure_words?.length > 0 && [
        h("p.meta", "The worker's last words. Calls overlapped, so they may be another call's:"),
        h("pre", first.unsure_words.map((text) => h("div", text))),
      ],
    ),
    h(
      "div.list.examples",
      others.map((example) =>
        row(
          link(example),
          workerName(example.worker),
          gist(example),
          moment(example.end_ns ?? example.start_ns),
        ),
      ),
      size > examples.length && h("a.row.all", { href: all }, `All ${number(size)} →`),
    ),
  );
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
