// The output of one call or worker, with its search, its count, and the line that a link names.

import { fill, h, region } from "./dom.js";
import { count } from "./format.js";
import { badge, controls } from "./parts.js";
import { callLink, currentRoute, download, get, pageLink } from "./server.js";
import { Terminal, jumpButtons } from "./terminal.js";

export function outputPane(title, owner, { q, stream, at, line, find, index, hit }, whenEmpty) {
  const filters = { ...owner, q, stream, hit: hit ?? find };
  const terminal = new Terminal("output", filters);
  const notice = h("p.notice.gone", { hidden: true, role: "status" });
  let wanted = line ? { key: line } : find ? { text: find, index } : at ? { number: at } : null;
  let removed = 0;
  let opened = false;

  const sayWhenEmpty = () => {
    const otherwise = removed ? "Its output was removed to make room." : whenEmpty;
    terminal.whenEmpty = filters.q || filters.stream ? "No line matches." : otherwise;
  };
  const say = (sentence) => {
    fill(notice, sentence);
    notice.hidden = !sentence;
  };
  const make = controls(filters, () => {
    wanted = null;
    say("");
    sayWhenEmpty();
    return terminal.toEnd();
  });

  /** Asked at every update: the line may yet arrive, and a line's call is known only later. */
  async function followLink() {
    const { number, call } = await get("line", { ...owner, ...wanted });
    if (!terminal.element.isConnected) return;
    if (!number && call) return location.replace(callLink(call, { line, hit }));
    if (!number)
      say("The line of this link is not here. It was removed, has not arrived, or is in another store.");
    if (!number || opened) return terminal.update();
    opened = true;
    if (find) wanted = null;
    say(
      at &&
        "This older kind of link counts lines as they arrived. If the store was rebuilt since, it may mark another line.",
    );
    await terminal.toRecord(number, filters.hit);
    terminal.element.scrollIntoView({ block: "nearest" });
  }

  const state = region("span.completeness", drawCompleteness);
  const save = () => download({ ...owner, stream: filters.stream });
  const bar = h(
    "div.bar",
    h("div.heading", h("h2", title), state),
    make.text("q", "Search this output"),
    make.choice("stream", "All streams", ["stdout", "stderr"]),
    jumpButtons(terminal, save),
  );
  return {
    parts: [bar, notice, terminal.element],
    update({ completeness, outcome }) {
      removed = completeness.removed;
      sayWhenEmpty();
      state.show({ ...completeness, running: outcome === "running" });
      return wanted ? followLink() : terminal.update();
    },
  };
}

function drawCompleteness({ lines, missing, removed, gap, uncounted_gap, complete, running }) {
  const total = h("span.meta", count(lines, "line"));
  if (missing || uncounted_gap) {
    const lost = missing - removed;
    const some = lost ? `${uncounted_gap ? "at least " : ""}${count(lost, "line")}` : "lines";
    const mark = (lost > 0 || uncounted_gap) && badge("unknown", `${some} missing`);
    const made = removed > 0 && badge("neutral", `${count(removed, "line")} removed to make room`);
    const href = pageLink(currentRoute().parts, { line: gap });
    return [total, mark && gap ? h("a", { href, title: "Show the gap" }, mark) : mark, made];
  }
  if (running) return [total, badge("running", "live")];
  if (!complete) return [total, badge("unknown", "more may come")];
  return [total, lines > 0 && badge("ok", "complete")];
}
