// The reader's place on a page, which Back and a reload return to.

import { firstInView, linkTo } from "./dom.js";
import { note } from "./server.js";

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
