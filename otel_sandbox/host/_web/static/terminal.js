// A window onto an output of any length. It loads more as it scrolls, and follows the end.

import { fill, firstInView, folded, h, marked } from "./dom.js";
import { clipped, clock, count } from "./format.js";
import { workerName } from "./parts.js";
import { callLink, get, workerLink } from "./server.js";

const PAGE = 200;
// With more rows than this, scrolling gets slow. The far end is dropped, and loaded again if asked.
const MOST_ROWS = 1500;
const LOAD_MARGIN_PX = 400;
const AT_END_PX = 24;
// Of the last rows, this many may be events that have overtaken their lines.
const UNSETTLED_ROWS = 50;

export class Terminal {
  whenEmpty = "";
  #rows = h("div.rows");
  #notice = h("p.none");
  #pane = h(
    "div.terminal",
    { tabIndex: 0, role: "log", ariaLabel: "Output", ariaLive: "off" },
    this.#rows,
    this.#notice,
  );
  #resume = h("button.paused", { hidden: true, onclick: () => this.toEnd() }, "Paused. Follow the end (G)");
  #earlier = false;
  #later = false;
  // Only the reader ends it. The distance to the end cannot tell: it grows when the pane shrinks.
  #following = true;
  #top = 0; // where the pane was last scrolled to
  #shownFor; // the filters that the rows are for
  #queue = Promise.resolve();
  #extending = false;
  #left = history.state?.places?.terminal; // where the reader was, on coming back

  /** `filters` go to the endpoint, and may change before a call of `toEnd`. */
  constructor(endpoint, filters) {
    Object.assign(this, { endpoint, filters });
    this.element = h("div.window", { dataset: { place: "terminal" } }, this.#pane, this.#resume);
    this.element.place = (clicked) => {
      const row = clicked?.closest(".line") ?? (!this.#following && firstInView([...this.#rows.children]));
      return row ? { number: row.record.number, top: row.offsetTop - this.#pane.scrollTop } : null;
    };
    this.#pane.onscroll = () => this.#scrolled();
    const resized = new ResizeObserver(
      () => this.#readerHasLeft() || (this.#following && this.#scrollToEnd()),
    );
    resized.observe(this.#pane);
    resized.observe(this.#rows);
    // A reader who opens a traceback wants to read it from its start.
    this.#rows.onclick = ({ target }) =>
      target.closest("details:not([open]) > summary") && this.#follow(false);
  }

  toStart() {
    return this.#next(async () => {
      const page = await this.#fetch({});
      this.#replace(page.records, false, page.more);
      this.#pauseAt(0);
    });
  }

  toEnd() {
    return this.#next(() => {
      this.#follow(true);
      this.#top = this.#pane.scrollTop;
      return this.#loadEnd();
    });
  }

  /** `needle` is marked in it, since one record can be a whole traceback. */
  toRecord(number, needle) {
    return this.#next(async () => {
      const found = await this.#loadAround(number);
      if (!found) return;
      const chosen = this.#line(found.record, needle);
      found.replaceWith(chosen);
      chosen.classList.add("chosen");
      chosen.querySelector("details")?.setAttribute("open", "");
      this.#changed();
      const target = chosen.querySelector(".folded mark") ?? chosen.querySelector("mark") ?? chosen;
      this.#pauseAt(target.offsetTop - this.#pane.clientHeight / 3);
    });
  }

  /** Returns the row of that record, if it is still there. */
  async #loadAround(number) {
    this.#left = null;
    const before = await this.#fetch({ beyond: number, backwards: 1 });
    const after = await this.#fetch({ beyond: before.records[0]?.number });
    this.#replace([...before.records.reverse(), ...after.records], before.more, after.more);
    return [...this.#rows.children].find((row) => row.record.number === number);
  }

  /** The store has changed. A reader who has scrolled up is left in peace. */
  update() {
    return this.#next(async () => {
      const left = this.#left;
      const row = left && (await this.#loadAround(left.number));
      if (row) return this.#pauseAt(row.offsetTop - left.top);
      this.#readerHasLeft();
      if (this.#following || this.#shownFor !== JSON.stringify(this.filters)) return this.#loadEnd();
      this.#later = true;
      await this.#extend();
    });
  }

  /** One change at a time, so that a slow answer cannot land on a newer window. */
  #next(change) {
    const done = this.#queue.then(change);
    this.#queue = done.catch(() => {});
    return done;
  }

  async #fetch(position) {
    const wanted = JSON.stringify(this.filters);
    try {
      const page = await get(this.endpoint, { ...this.filters, ...position, limit: PAGE });
      if (wanted !== this.#shownFor) fill(this.#rows);
      this.#shownFor = wanted;
      return page;
    } catch (error) {
      // The rows of other filters would pass for the answer.
      if (wanted !== this.#shownFor) {
        this.#replace([], false, false);
        fill(this.#notice, "Waiting for the view to answer.");
      }
      throw error;
    }
  }

  #line(record, needle = this.filters.q) {
    const row = line(record, { needle, withOrigin: this.endpoint === "search" });
    return Object.assign(row, { record, state: JSON.stringify(record) });
  }

  #follow(following) {
    this.#following = following;
    this.#resume.hidden = following;
  }

  #scrollTo(top) {
    this.#pane.scrollTop = top;
    this.#top = this.#pane.scrollTop;
  }

  #scrollToEnd() {
    this.#scrollTo(this.#pane.scrollHeight);
  }

  #pauseAt(top) {
    this.#scrollTo(top);
    this.#follow(!this.#later && this.#distanceToEnd() <= AT_END_PX);
  }

  #distanceToEnd() {
    return this.#pane.scrollHeight - this.#pane.scrollTop - this.#pane.clientHeight;
  }

  /** The scroll event comes a frame late, so this is also asked before the pane is moved. */
  #readerHasLeft() {
    const hasLeft = this.#pane.scrollTop < this.#top && this.#distanceToEnd() > AT_END_PX;
    if (hasLeft) this.#follow(false);
    return hasLeft;
  }

  #scrolled() {
    const isBack = this.#pane.scrollTop > this.#top && !this.#later && this.#distanceToEnd() <= AT_END_PX;
    if (!this.#readerHasLeft() && isBack) this.#follow(true);
    this.#top = this.#pane.scrollTop;
    if (this.#extending) return;
    this.#extending = true;
    this.#next(() => this.#extend()).finally(() => (this.#extending = false));
  }

  /** The end is asked for whole: a line may have grown, or its call may have left the filter. */
  async #loadEnd() {
    const page = await this.#fetch({ backwards: 1 });
    if (this.#rows.firstChild && (this.#readerHasLeft() || !this.#following)) {
      this.#later = true;
      return;
    }
    this.#replace(page.records.reverse(), page.more, false);
    this.#follow(true);
    this.#scrollToEnd();
  }

  /** Rows that have not changed stay in place, with their selection and their open folds. */
  #replace(records, earlier, later) {
    const states = records.map((record) => JSON.stringify(record));
    const wanted = new Set(states);
    const chosen = this.#rows.querySelector(".chosen")?.record.key;
    for (const row of [...this.#rows.children]) if (!wanted.has(row.state)) row.remove();
    let next = this.#rows.firstChild;
    records.forEach((record, index) => {
      if (next?.state === states[index]) next = next.nextSibling;
      else
        this.#rows.insertBefore(this.#line(record), next).classList.toggle("chosen", record.key === chosen);
    });
    while (next?.nextSibling) next.nextSibling.remove();
    next?.remove();
    [this.#earlier, this.#later] = [earlier, later];
    this.#changed();
  }

  #changed() {
    this.#notice.hidden = this.#rows.childElementCount > 0;
    fill(this.#notice, this.whenEmpty);
    for (const row of this.#rows.children) {
      row.classList.toggle("same", row.dataset.origin === row.previousSibling?.dataset.origin);
    }
  }

  async #extend() {
    const rows = this.#rows;
    if (this.#earlier && rows.firstChild && this.#pane.scrollTop < LOAD_MARGIN_PX && !this.#following) {
      const page = await this.#fetch({ beyond: rows.firstChild.record.number, backwards: 1 });
      this.#earlier = page.more;
      this.#holdingStill(rows.firstChild, () =>
        rows.prepend(...page.records.reverse().map((record) => this.#line(record))),
      );
      while (rows.childElementCount > MOST_ROWS) {
        rows.lastChild.remove();
        this.#later = true;
      }
    } else if (this.#later && this.#distanceToEnd() < LOAD_MARGIN_PX) {
      const last = [...rows.children].slice(-UNSETTLED_ROWS);
      const settled =
        last.findLast(({ record }) => record.stream && !record.partial) ?? last[0]?.previousSibling;
      const unfinished = [...rows.children].filter(({ record }) => record.partial).slice(-PAGE);
      const page = await this.#fetch({
        beyond: settled?.record.number,
        unfinished: unfinished.map(({ record }) => record.number).join(),
      });
      // What comes again, or has become part of a longer line, leaves its old place.
      const replaced = new Set([...page.joined, ...page.records.map(({ number }) => number)]);
      const top = this.#pane.scrollTop;
      for (const row of [...rows.children]) if (replaced.has(row.record.number)) row.remove();
      rows.append(...page.records.map((record) => this.#line(record)));
      this.#scrollTo(top);
      this.#later = page.more;
      this.#holdingStill(rows.lastChild, () => {
        while (rows.childElementCount > MOST_ROWS) {
          rows.firstChild.remove();
          this.#earlier = true;
        }
      });
      if (!this.#later && this.#distanceToEnd() <= AT_END_PX) this.#follow(true);
    }
  }

  #holdingStill(row, change) {
    const offset = row && row.offsetTop - this.#pane.scrollTop;
    change();
    this.#changed();
    if (row) this.#scrollTo(row.offsetTop - offset);
  }
}

export function jumpButtons(terminal, download) {
  const button = (key, label, jump) =>
    h("button", { dataset: { key }, title: `${label} (${key})`, onclick: jump }, label);
  return [
    button("g", "Start", () => terminal.toStart()),
    button("G", "End", () => terminal.toEnd()),
    button("d", "Download", download),
  ];
}

const LEVELS = ["TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL"];
const [WARN, ERROR] = [13, 17];

/** A record's row. `withOrigin` names the worker and the tool. Its link opens it among its neighbours. */
function line(record, { needle, withOrigin }) {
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
