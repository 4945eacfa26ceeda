// Failures by reason, which open into their groups, and the page of one group.

import { h, region, wasOpen } from "./dom.js";
import { clipped, count, moment, number, sum } from "./format.js";
import { growingList } from "./growing.js";
import { controls, failureList, hiddenBadge, placeOf, reasonBadge, tone, workerName } from "./parts.js";
import { get, groupLink, pageLink } from "./server.js";

const GROUPS_AT_FIRST = 10;
const TOOLS_NAMED = 3;
const ORIGINS = { environment: "Environment", workload: "Workload", unknown: "Unknown origin" };

export function failuresByReason(filters) {
  const lists = new Map(); // each reason's groups, which are asked for only while it is open
  const groupsOf = (reason) => {
    if (!lists.has(reason)) {
      const only = {};
      const draw = (data) => drawGroups(data, filters);
      const list = growingList("failures", draw, only, GROUPS_AT_FIRST, `groups of ${reason}`);
      list.load = () => Object.assign(only, filters, { reason }) && list.update();
      lists.set(reason, list);
    }
    return lists.get(reason);
  };
  const reasons = region("div", (found) => drawReasons(found, groupsOf));
  const heading = h("h2");
  let total = 0;
  let asked = 0;

  async function update() {
    const mine = ++asked;
    const found = (await get("reasons", filters)).reasons;
    if (mine !== asked) return;
    const [failures, groups] = ["count", "groups"].map((name) => sum(found.map((reason) => reason[name])));
    const some =
      failures < total ? `${number(failures)} of ${count(total, "failure")}` : count(failures, "failure");
    heading.textContent = `${some} in ${count(groups, "group")}`;
    reasons.show(found);
    await Promise.all([...reasons.querySelectorAll("[open] > .growing")].map((list) => list.load()));
  }

  const make = controls(filters, update);
  const [origins, tools] = [make.toggles("origin", ORIGINS), make.choice("tool", "All tools")];
  const bar = h("div.bar", heading, make.chip("reason"), origins, tools, make.text("rollout", "Rollout"));
  return {
    element: h("section.failures", { hidden: true }, bar, reasons),
    update(status) {
      const ofOrigin = (origin) => status.reasons.filter((why) => tone(why.origin) === tone(origin));
      origins.count((origin) => sum(ofOrigin(origin).map(({ count }) => count)));
      total = sum(status.reasons.map(({ count }) => count));
      tools.offer(status.tools);
      return update();
    },
  };
}

function drawReasons(reasons, groupsOf) {
  if (!reasons.length) return h("p.none", "No failure matches.");
  const rows = reasons.map((why) => {
    const [name, groups, share] = [`reason ${why.reason}`, groupsOf(why.reason), h("span")];
    share.style.width = `${(100 * why.count) / reasons[0].count}%`;
    return h(
      `details.by-reason.${tone(why.origin)}`,
      {
        dataset: { name },
        open: wasOpen(name) ?? reasons.length === 1,
        ontoggle: ({ target }) => target.open && groups.load(),
      },
      h(
        "summary.lead",
        h("span.count", number(why.count)),
        h("span", reasonBadge(why)),
        h("span.share", share),
        h("pre", { title: "Of its largest group" }, why.line),
        h("span.meta.size-of", count(why.groups, "group")),
      ),
      groups,
    );
  });
  return h("div.cards", rows);
}

function drawGroups({ groups }, { rollout, tool }) {
  return groups.map((group) => drawGroup(group, groupLink(group.fingerprint, { rollout, tool })));
}

export function failure([fingerprint], filters) {
  const only = { ...filters, fingerprint };
  const head = region("div.summary", drawGroupPage);
  const instances = growingList("instances", (data) => data.failures.length > 0 && failureList(data), only);
  const update = async () => {
    const wanted = { ...only };
    const [found, { counts }] = await Promise.all([
      get("failures", wanted),
      get("rollouts", { ...wanted, limit: 1 }),
      instances.update(),
    ]);
    head.show({ ...found, only: wanted, rollouts: sum(Object.values(counts)) });
    page.title = found.groups[0]?.reason ?? "Failure";
  };
  const make = controls(only, update);
  const bar = h(
    "div.bar",
    h("h2", "Each time, newest first"),
    make.chip("tool"),
    make.text("rollout", "Rollout"),
  );
  const page = { element: h("div", head, h("section", bar, instances)), update, walks: only };
  return page;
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
        h("pre", latest.line),
        h(
          "div.what.meta",
          where(group),
          hiddenBadge(group) || (latest.cause !== group.reason && h("span", latest.cause)),
          latest.command && h("code", "$ ", latest.command),
        ),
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

function drawGroupPage({ groups: [group], first_ns, last_ns, only, rollouts: total }) {
  if (!group) return h("p.none", "No failure here matches.");
  const rollouts = h("a", { href: pageLink(["rollouts"], only) }, count(total, "rollout"));
  return [
    h(
      "div.title",
      h("h1", count(group.count, "failure"), " ", reasonBadge(group), " ", hiddenBadge(group)),
      h(
        "p.meta",
        `Origin: ${group.origin} · in `,
        rollouts,
        " · ",
        period(group),
        " · fingerprint ",
        h("code", only.fingerprint),
      ),
    ),
    h(`pre.example.${tone(group.origin)}`, group.latest.line),
    h(`div.when.whole.${tone(group.origin)}`, strip(group), h("div.axis", moment(first_ns), moment(last_ns))),
  ];
}
