// The first page, which has the failures by fingerprint, and the page of one such group.

import { h, region } from "./dom.js";
import { clipped, count, moment, number, sum } from "./format.js";
import {
  VERDICTS,
  callList,
  controls,
  failureList,
  growingList,
  placeOf,
  reasonBadge,
  reasonsIn,
  tone,
  workerName,
} from "./parts.js";
import { get, groupLink, pageLink } from "./server.js";

const GROUPS_AT_FIRST = 50;
const TOOLS_NAMED = 3;
const ORIGINS = {
  environment: ["Environment", "a limit, the network, or something missing"],
  workload: ["Workload", "its own code or tests"],
  unknown: ["Unknown origin", "timeouts, kills, and the rest"],
};

export function overview(_, filters) {
  const headline = region("div", drawHeadline);
  const origins = region("div.origins", (status) => drawOrigins(status, filters));
  const groups = growingList("failures", (data) => drawGroups(data, filters), filters, GROUPS_AT_FIRST);
  const make = controls(filters, groups.update);
  const [reasons, tools] = [make.choice("reason", "All reasons"), make.choice("tool", "All tools")];
  const bar = h(
    "div.bar",
    h("h2", "By fingerprint, most frequent first"),
    make.chip("origin"),
    reasons,
    tools,
    make.text("rollout", "Rollout"),
  );
  const failures = h("div", { hidden: true }, origins, h("section", bar, groups));
  const running = growingList("calls", callList, { outcome: "running" }, 10);
  const latest = growingList("calls", callList, {}, 10);
  const runningSection = h("section", { hidden: true }, h("h2", "Running now"), running);
  const latestSection = h("section", { hidden: true }, h("h2", "Latest calls"), latest);
  return {
    title: "Failures",
    element: h("div", headline, failures, runningSection, latestSection),
    async update(status) {
      const hasFailures = status.reasons.length > 0;
      const showsLatest = !hasFailures && !status.calls.running && Object.keys(status.calls).length > 0;
      await Promise.all([
        groups.update(),
        status.calls.running && running.update(),
        showsLatest && latest.update(),
      ]);
      headline.show(status);
      origins.show({ reasons: status.reasons });
      reasons.offer(reasonsIn(status));
      tools.offer(status.tools);
      failures.hidden = !hasFailures;
      runningSection.hidden = !status.calls.running;
      latestSection.hidden = !showsLatest;
    },
  };
}

export function failure([fingerprint], filters) {
  const only = { ...filters, fingerprint };
  const head = region("div.summary", (data) => drawGroupPage(data, fingerprint));
  const instances = growingList("instances", (data) => data.failures.length > 0 && failureList(data), only);
  const update = async () => {
    const [found] = await Promise.all([get("failures", only), instances.update()]);
    head.show(found);
    page.title = found.groups[0]?.reason ?? "Failure";
  };
  const make = controls(only, update);
  const bar = h(
    "div.bar",
    h("h2", "Each time, newest first"),
    make.chip("tool"),
    make.text("rollout", "Rollout"),
  );
  const page = { element: h("div", head, h("section", bar, instances)), update };
  return page;
}

/** Where no rollout has an id, each worker stands for one. */
const everyone = ({ rollouts, workers }) =>
  rollouts.named ? count(rollouts.total, "rollout") : count(workers, "worker");

function drawHeadline(status) {
  const { calls, workers, rollouts, reasons, removed, loading } = status;
  if (!workers && loading) return h("div.welcome", h("h1", "Loading…"));
  if (!workers && status.problem_count)
    return h("div.welcome", h("h1", "Nothing could be loaded"), h("p", "The reason is above."));
  if (!workers && !removed.workers) return welcome(status.needs_token);
  const failures = sum(reasons.map(({ count }) => count));
  const tally = ["failed", "running", "ok", "unknown"]
    .filter((outcome) => calls[outcome])
    .map((outcome) => [
      " · ",
      h("a", { href: pageLink(["calls"], { outcome }) }, `${number(calls[outcome])} ${outcome}`),
    ]);
  const none = removed.failures ? "No failure is left" : loading ? "No failures so far" : "No failures";
  const title = failures
    ? `${count(failures, "failure")} in ${everyone(status)}`
    : `${none} in ${everyone(status)}`;
  const verdicts = VERDICTS.filter((verdict) => rollouts.verdicts[verdict]).map((verdict) => [
    h("a", { href: pageLink(["rollouts"], { verdict }) }, `${number(rollouts.verdicts[verdict])} ${verdict}`),
    " · ",
  ]);
  return h("div.title", h("h1", title), h("p.meta", verdicts, count(sum(Object.values(calls)), "tool call"), tally));
}

function drawOrigins(status, filters) {
  return Object.entries(ORIGINS).map(([origin, [name, meaning]]) => {
    const total = sum(
      status.reasons.filter((why) => tone(why.origin) === tone(origin)).map(({ count }) => count),
    );
    const chosen = filters.origin === origin;
    return h(
      `a.origin-total.${total ? tone(origin) : "neutral"}`,
      { href: pageLink([""], { origin: !chosen && origin }), ariaCurrent: chosen ? "true" : null },
      h("span.count", number(total)),
      h("b", name),
      h("span.meta", meaning),
    );
  });
}

function drawGroups({ groups, first_ns, last_ns }, { rollout, tool }) {
  if (!groups.length) return h("p.none", "No failure matches.");
  const axis = h("div.axis", moment(first_ns), moment(last_ns));
  return h(
    "div.groups",
    h(
      "div.group-head",
      h("span", "Count"),
      h("span", "Reason, tool and key line"),
      h("span", "Rollouts"),
      axis,
    ),
    groups.map((group) => drawGroup(group, groupLink(group.fingerprint, { rollout, tool }))),
  );
}

function drawGroup(group, href) {
  const { latest, rollouts } = group;
  return h(
    `article.group.${tone(group.origin)}`,
    h(
      "a.lead",
      { href },
      h("span.count", `${number(group.count)}×`),
      h(
        "div.why",
        h(
          "div.what",
          reasonBadge(group),
          where(group),
          latest.cause !== group.reason && h("span.meta", latest.cause),
        ),
        h("pre", latest.line),
      ),
      h(
        "div.touched",
        h("b", count(rollouts, "rollout")),
        h("div.meta", workerName(latest.rollout), rollouts > 1 && ` and ${number(rollouts - 1)} more`),
      ),
      h("div.when", strip(group), h("span.meta", period(group))),
    ),
  );
}

function where({ tools, latest }) {
  if (tools.length < 2) return h("h3", placeOf(latest));
  const more = tools.length > TOOLS_NAMED && ` and ${count(tools.length - TOOLS_NAMED, "other")}`;
  return h(
    "h3",
    tools.slice(0, TOOLS_NAMED).map((tool, i) => [i > 0 && ", ", clipped(tool, 40)]),
    more,
  );
}

function period({ first_ns, latest }) {
  const [first, last] = [moment(first_ns), moment(latest.time_ns)];
  return first.textContent === last.textContent ? last : [first, " to ", last];
}

/** When the group's failures occurred, between the first and the last of all failures. */
function strip({ slices }) {
  const most = Math.max(...slices, 3);
  const bars = slices.map((n) => {
    const bar = h("span");
    bar.style.height = n ? `${Math.max((100 * n) / most, 25)}%` : "0";
    return bar;
  });
  return h("div.strip", { role: "img", ariaLabel: "When they occurred" }, bars);
}

function drawGroupPage({ groups: [group], first_ns, last_ns }, fingerprint) {
  if (!group) return h("p.none", "No failure here has this fingerprint.");
  const rollouts = h(
    "a",
    { href: pageLink(["rollouts"], { fingerprint }) },
    count(group.rollouts, "rollout"),
  );
  return [
    h(
      "div.title",
      h("h1", count(group.count, "failure"), " ", reasonBadge(group)),
      h(
        "p.meta",
        `Origin: ${group.origin} · in `,
        rollouts,
        " · ",
        period(group),
        " · fingerprint ",
        h("code", fingerprint),
      ),
    ),
    h(`pre.example.${tone(group.origin)}`, group.latest.line),
    h(`div.when.whole.${tone(group.origin)}`, strip(group), h("div.axis", moment(first_ns), moment(last_ns))),
  ];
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
