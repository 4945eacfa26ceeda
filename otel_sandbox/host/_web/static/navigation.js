// Moving about: the reader's place on a page, which Back and a reload return to, and the keyboard.

import { firstInView, isInView, linkTo } from "./dom.js";
import { callLink, currentRoute, get, note } from "./server.js";

const main = document.querySelector("main");
const all = (selector) => [...main.querySelectorAll(selector)];

/** An element with `data-place` has a place of its own, which it takes up as it is made. */
export function notePlace(clicked) {
  const focused = (clicked ?? document.activeElement)?.closest("main a");
  const link = focused ?? firstInView(all("a.row, a.lead"));
  note({
    top: scrollY,
    link: link && { href: link.href, top: link.getBoundingClientRect().top, focused: Boolean(focused) },
    folds: Object.fromEntries(all("details[data-name]").map((fold) => [fold.dataset.name, fold.open])),
    places: Object.fromEntries(all("[data-place]").map((part) => [part.dataset.place, part.place(clicked)])),
  });
}

export function restorePlace() {
  const { top, link } = history.state ?? {};
  if (top !== undefined) scrollTo(0, top);
  const found = link && linkTo(link.href, main, link.top);
  if (!found) return;
  scrollBy(0, found.getBoundingClientRect().top - link.top);
  if (link.focused) found.focus({ preventScroll: true });
}

const ROWS = "main a.lead, main a.row, main summary.lead, main a.origin, main .terminal summary";
const WALKED = "walked";

function moveFocus(step) {
  const rows = [...document.querySelectorAll(ROWS)].filter((row) => row.checkVisibility());
  const index = rows.indexOf(document.activeElement);
  if (index >= 0 && isInView(rows[index])) return rows[index + step]?.focus();
  const ordered = step > 0 ? rows : rows.reverse();
  (firstInView(ordered) ?? ordered[0])?.focus();
}

/** A page's `walks` are the filters of its calls. A call's page goes on with the page before it. */
export function noteWalk(page) {
  if (currentRoute().parts[0] !== "call") sessionStorage.setItem(WALKED, JSON.stringify(page?.walks ?? {}));
}

async function openFailure(forwards) {
  const [name, trace, span] = currentRoute().parts;
  const filters = JSON.parse(sessionStorage.getItem(WALKED)) ?? {};
  const later = forwards === (filters.order === "oldest");
  const { call } = await get("next", { ...filters, ...(name === "call" && { trace, span }), later });
  if (call) location.hash = callLink(call);
}

const ACTIONS = {
  j: () => moveFocus(1),
  k: () => moveFocus(-1),
  n: () => openFailure(true),
  p: () => openFailure(false),
  u: () => history.back(),
  "/": () => (document.querySelector("[name=q]") ?? document.querySelector("#search")).select(),
};

/** A control with `data-key` is pressed by that key. */
export function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (document.querySelector("dialog[open]") && event.key !== "?") return;
  if (event.target.matches("input, select")) {
    if (event.key === "Escape") {
      event.preventDefault();
      event.target.blur();
    }
    return;
  }
  const control = document.querySelector(`[data-key="${CSS.escape(event.key)}"]`);
  if (!control && !Object.hasOwn(ACTIONS, event.key)) return;
  event.preventDefault();
  if (control) control.click();
  else ACTIONS[event.key]();
}
