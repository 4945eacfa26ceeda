// A window onto an output of any length. It loads more as it scrolls, and follows the end.

import { fill, h } from "./dom.js";
import { line } from "./line.js";
import { get } from "./server.js";

const PAGE = 200;
// With more rows than this, scrolling gets slow. The far end is dropped, and loaded again if asked.
const MOST_ROWS = 1500;
const LOAD_MARGIN_PX = 400;
const AT_END_PX = 24;

export class Terminal {
  #rows = h("div.rows");
  #notice = h("p.none");
  #earlier = false;
  #later = false;
  #searchedTo;
  #queue = Promise.resolve();
  #extending = false;

  /** `filters` go to the endpoint, and may change before a call of `toEnd`. */
  constructor(endpoint, filters, whenEmpty) {
    Object.assign(this, { endpoint, filters, whenEmpty });
    this.element = h(
      "div.terminal",
      { tabIndex: 0, role: "log", ariaLabel: "Output", ariaLive: "off" },
      this.#rows,
      this.#notice,
    );
    this.element.onscroll = () => this.#extendIfNear();
  }

  toStart() {
    return this.#next(async () => {
      const page = await this.#fetch({});
      this.#replace(page.records, false, page.more);
      this.element.scrollTop = 0;
    });
  }

  toEnd() {
    return this.#next(() => this.#loadEnd(false));
  }

  toRecord(number) {
    return this.#next(async () => {
      const before = await this.#fetch({ beyond: number, backwards: 1 });
      const after = await this.#fetch({ beyond: number, inclusive: 1 });
      this.#replace([...before.records.reverse(), ...after.records], before.more, after.more);
      const chosen = [...this.#rows.children].find((row) => row.dataset.number === number);
      if (!chosen) return;
      chosen.classList.add("chosen");
      chosen.querySelector("details")?.setAttribute("open", "");
      this.element.scrollTop = chosen.offsetTop - this.element.clientHeight / 3;
    });
  }

  /** The store has changed. A reader who has scrolled up is left in peace. */
  update() {
    return this.#next(async () => {
      if (this.#later || this.#distanceToEnd() > AT_END_PX) {
        this.#later = true;
      } else if (this.#searchedTo === undefined) {
        await this.#loadEnd(true);
      } else {
        // A search of the whole store is too slow to repeat, and its new rows all come last.
        const page = await this.#fetch({ beyond: this.#searchedTo });
        if (page.more) return this.#loadEnd(true);
        this.#searchedTo = page.searched_to;
        this.#append(page);
        this.element.scrollTop = this.element.scrollHeight;
      }
    });
  }

  /** One change at a time, so that a slow answer cannot land on a newer window. */
  #next(change) {
    const done = this.#queue.then(change);
    this.#queue = done.catch(() => {});
    return done;
  }

  #fetch(position) {
    return get(this.endpoint, { ...this.filters, ...position, limit: PAGE });
  }

  #line(record) {
    return line(record, { needle: this.filters.q, withOrigin: this.endpoint === "search" });
  }

  #distanceToEnd() {
    return this.element.scrollHeight - this.element.scrollTop - this.element.clientHeight;
  }

  async #loadEnd(keepRows) {
    const page = await this.#fetch({ backwards: 1 });
    if (keepRows && this.#distanceToEnd() > AT_END_PX) {
      this.#later = true;
      return;
    }
    this.#searchedTo = page.searched_to;
    this.#replace(page.records.reverse(), page.more, false, keepRows);
    this.element.scrollTop = this.element.scrollHeight;
  }

  /** Rows that are kept stay in place, with their selection and their open folds. */
  #replace(records, earlier, later, keepRows = false) {
    const wanted = new Set(keepRows ? records.map((record) => String(record.number)) : []);
    for (const row of [...this.#rows.children]) if (!wanted.has(row.dataset.number)) row.remove();
    let next = this.#rows.firstChild;
    for (const record of records) {
      if (next?.dataset.number === String(record.number)) next = next.nextSibling;
      else this.#rows.insertBefore(this.#line(record), next);
    }
    while (next?.nextSibling) next.nextSibling.remove();
    next?.remove();
    [this.#earlier, this.#later] = [earlier, later];
    this.#showNotice();
  }

  #showNotice() {
    this.#notice.hidden = this.#rows.childElementCount > 0;
    fill(this.#notice, this.filters.q ? "No line matches." : this.whenEmpty);
  }

  #append(page) {
    this.#rows.append(...page.records.map((record) => this.#line(record)));
    this.#later = page.more;
    this.#holdingStill(this.#rows.lastChild, () => {
      while (this.#rows.childElementCount > MOST_ROWS) {
        this.#rows.firstChild.remove();
        this.#earlier = true;
      }
    });
    this.#showNotice();
  }

  #prepend(page) {
    this.#earlier = page.more;
    this.#holdingStill(this.#rows.firstChild, () => {
      this.#rows.prepend(...page.records.reverse().map((record) => this.#line(record)));
    });
    while (this.#rows.childElementCount > MOST_ROWS) {
      this.#rows.lastChild.remove();
      this.#later = true;
    }
  }

  #holdingStill(row, change) {
    const offset = row && row.offsetTop - this.element.scrollTop;
    change();
    if (row) this.element.scrollTop = row.offsetTop - offset;
  }

  #extendIfNear() {
    if (this.#extending) return;
    this.#extending = true;
    this.#next(async () => {
      const { firstChild, lastChild } = this.#rows;
      if (this.#earlier && this.element.scrollTop < LOAD_MARGIN_PX) {
        this.#prepend(await this.#fetch({ beyond: firstChild.dataset.number, backwards: 1 }));
      } else if (this.#later && this.#distanceToEnd() < LOAD_MARGIN_PX) {
        const page = await this.#fetch({ beyond: lastChild?.dataset.number });
        this.#searchedTo = page.searched_to;
        this.#append(page);
      }
    }).finally(() => (this.#extending = false));
  }
}

export function jumpButtons(terminal) {
  const button = (key, label, jump) =>
    h("button", { dataset: { key }, title: `${label} (${key})`, onclick: jump }, label);
  return [button("g", "Start", () => terminal.toStart()), button("G", "End", () => terminal.toEnd())];
}
