// One record as a row of the terminal.

import { folded, h, marked } from "./dom.js";
import { clipped, clock, count } from "./format.js";
import { workerName } from "./parts.js";
import { callLink, workerLink } from "./server.js";

const LEVELS = ["TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL"];
const [WARN, ERROR] = [13, 17];

/** `withOrigin` names the worker and the tool. A row's link opens it among its neighbours. */
export function line(record, { needle, withOrigin }) {
  const tone = record.severity >= ERROR ? "error" : record.severity >= WARN ? "warning" : "";
  const kind = record.stream ?? (record.event ? "event" : "log");
  const gap = record.gap ? "gap" : "";
  const at = { line: record.key, hit: needle };
  const href = record.call ? callLink(record.call, at) : workerLink(record.worker, at);
  const time = clock(record.time_ns, true);
  return h(
    `div.line.${kind}.${tone}.${gap}`,
    { dataset: { number: record.number, origin: `${record.worker} ${record.call?.span_id}` } },
    withOrigin &&
      h(
        "a.origin",
        { href },
        workerName(record.call?.rollout ?? record.worker),
        " ",
        record.call && h("b", clipped(record.call.tool)),
      ),
    h(
      "a.time",
      { href, tabIndex: -1, title: "Link to this line" },
      h("span.wide", time),
      h("span.narrow", "#"),
    ),
    h("span.gutter", { stderr: "err", log: "log", event: "◆" }[kind]),
    h("div.text", text(record, kind, needle)),
  );
}

function text(record, kind, needle) {
  const ours = record.event?.startsWith("sandbox.");
  const level = record.severity > 0 && LEVELS[Math.min((record.severity - 1) >> 2, 5)];
  const label = kind === "log" ? [level, record.scope] : ours ? [] : [record.event];
  const heading =
    label.some(Boolean) && h("span.label", marked(label.filter(Boolean).join(" "), needle), ": ");
  const extras = Object.entries(record.attributes).map(([key, value]) =>
    h("span.extra", marked(` ${key}=${value}`, needle)),
  );
  const body = marked(record.body, needle);
  if (record.headline === null) {
    const partial = record.partial && h("span.partial", { title: "No line end here" });
    return [heading, body, extras, partial];
  }
  const has = (text) => folded(text).includes(folded(needle.trim()));
  const size = h("span.size", count(record.body.trimEnd().split("\n").length, "line"));
  return h(
    "details",
    { open: Boolean(needle) && !has(record.headline) },
    h("summary", heading, marked(record.headline, needle), extras, size),
    h("div.folded", body),
  );
}
