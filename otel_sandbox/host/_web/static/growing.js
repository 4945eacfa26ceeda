// A list that grows on request, pages through any length, and stands still while it is read.

import { h, region } from "./dom.js";
import { number, sum } from "./format.js";
import { get } from "./server.js";

const ROWS_AT_FIRST = 100;
// With more rows than this a list gets slow, so the rest is on further pages.
const MOST_ROWS = 1600;
const ROWS = "a.row, a.lead";

/** From the endpoint `name`. `filters` may change between updates. */
export function growingList(name, draw, filters, atFirst = ROWS_AT_FIRST, key = name) {
  let { limit = atFirst, offset, upto, lengthThen } = history.state?.places?.[key] ?? {};
  let asked = 0;
  let loading, shownFor, newest, start;

  /** The focus goes to the row with that index, which is the first that the reader has not seen. */
  const change = (act, row) => async () => {
    act();
    await element.update();
    [...rows.querySelectorAll(ROWS)].at(row)?.focus();
  };
  const button = (name, label, act, row) =>
    h("button.more", { dataset: { name }, onclick: change(act, row) }, label);

  function drawAll(data) {
    if (!data) return h("p.none", "Waiting for the view to answer.");
    const earlier = Math.max(data.offset - limit, 0);
    const grow = () => (limit = Math.min(limit * 4, MOST_ROWS));
    const turn = () => (offset = data.offset + limit);
    return [
      data.offset > 0 &&
        button("earlier", `Show the previous ${number(data.offset - earlier)}`, () => (offset = earlier), -1),
      draw(data),
      data.more &&
        (limit < MOST_ROWS
          ? button("more", "Show more", grow, limit)
          : button("more", "Show the next page", turn, 0)),
    ];
  }

  const rows = region("div", drawAll);
  const showNew = change(() => (upto = newest = offset = undefined), 0);
  const news = h("button", { hidden: true, onclick: showNew }, "More have arrived. Show them");
  const element = h("div.growing", { dataset: { place: key } }, h("div.news", news), rows);
  const isBeingRead = () =>
    start > 0 || rows.contains(document.activeElement) || rows.getBoundingClientRect().top < 0;

  element.place = (clicked) => {
    const isHeld = rows.contains(clicked) || isBeingRead();
    return { limit, offset, lengthThen, upto: isHeld ? newest : undefined };
  };
  element.update = () => (loading = load());

  async function load() {
    const [mine, wanted] = [++asked, JSON.stringify(filters)];
    if (shownFor && wanted !== shownFor) upto = offset = undefined;
    else if (shownFor) upto = isBeingRead() ? newest : undefined;
    try {
      const { newest: latest, ...data } = await get(name, { ...filters, limit, offset, upto });
      if (mine !== asked) return loading;
      const length = data.counts ? sum(Object.values(data.counts)) : latest;
      if (!upto) lengthThen = length;
      [shownFor, newest, start] = [wanted, upto ?? latest, data.offset];
      news.hidden = !(upto && latest > upto && length !== lengthThen);
      rows.show({ ...data, limit });
      return data;
    } catch (error) {
      // The rows of other filters would pass for the answer.
      if (mine === asked && wanted !== shownFor) rows.show(null);
      throw error;
    }
  }

  return element;
}
