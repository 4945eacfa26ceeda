// Builds elements. A string only ever becomes a text node, never markup.

// What would be invisible, or would reverse the text around it.
const CONTROLS = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]/g;

export function visible(text) {
  return String(text).replace(CONTROLS, (control) => {
    const code = control.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code.padStart(4, "0")}` : `\\x${code.padStart(2, "0")}`;
  });
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : visible(child)));
}

/** h("a.row", { href }, "text", child): the properties are optional. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object) {
    const { dataset, ...properties } = children.shift();
    Object.assign(element, properties);
    Object.assign(element.dataset, dataset);
  }
  element.append(...nodes(children));
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...nodes(children));
}

/**
 * An element that is drawn again only when its data changes. It then keeps the focus, and what the
 * reader has opened or scrolled: each such element is known by its `data-name`.
 */
export function region(selector, draw) {
  const element = h(selector);
  const named = () => [...element.querySelectorAll("[data-name]")];
  let drawn;
  element.show = (data) => {
    const state = JSON.stringify(data);
    if (state === drawn) return false;
    drawn = state;
    const focused = element.contains(document.activeElement) ? document.activeElement : null;
    const focusedAt = focused && top(focused);
    const anchor = scrollY > 0 && top(element) < 0 && firstInView([...element.querySelectorAll("a")]);
    const anchorAt = anchor && top(anchor);
    const before = new Map(
      named().map((old) => [old.dataset.name, { open: old.open, scrollTop: old.scrollTop }]),
    );
    fill(element, draw(data));
    const kept = named().filter((part) => before.has(part.dataset.name));
    // Folds first. Scrolling lays out the page, and a pane that was taller for a moment loses its place.
    for (const part of kept) part.open = before.get(part.dataset.name).open;
    for (const part of kept) part.scrollTop = before.get(part.dataset.name).scrollTop;
    const moved = anchor && linkTo(anchor.href, element, anchorAt);
    if (moved) scrollBy(0, top(moved) - anchorAt);
    if (focused) successor(focused, element, focusedAt)?.focus({ preventScroll: true });
    return true;
  };
  return element;
}

const top = (element) => element.getBoundingClientRect().top;

function successor(old, within, near) {
  if (old.isConnected) return old;
  if (old.href) return linkTo(old.href, within, near);
  const name = old.closest("[data-name]")?.dataset.name ?? "";
  const part = within.querySelector(`[data-name="${CSS.escape(name)}"]`);
  return part?.matches("details") ? part.firstChild : part;
}

/** Of several links to one address, the nearest to that height in the window. */
export function linkTo(href, within, near) {
  const links = [...within.querySelectorAll("a")].filter((a) => a.href === href);
  return links.sort((a, b) => Math.abs(top(a) - near) - Math.abs(top(b) - near))[0];
}

/** Whether its middle is in the window, and in its pane if it is a line of output. */
export function isInView(element) {
  const box = element.getBoundingClientRect();
  const pane = element.closest(".terminal")?.getBoundingClientRect();
  const middle = box.top + box.height / 2;
  const [from, to] = [Math.max(pane?.top ?? 0, 0), Math.min(pane?.bottom ?? Infinity, innerHeight)];
  return box.height > 0 && middle >= from && middle <= to;
}

export const firstInView = (elements) => elements.find(isInView);

/** As the reader left it, if this page is come back to. */
export const wasOpen = (name) => history.state?.folds?.[name];

export function fold(name, open, summary, ...content) {
  return h("details", { open: wasOpen(name) ?? open, dataset: { name } }, h("summary", summary), content);
}

/** Equal for texts that differ only in letter case, or in how their accents are encoded. */
export const folded = (text) => text.toLowerCase().toUpperCase().normalize("NFD");

/** The text, with every match of `needle` marked. */
export function marked(text, needle) {
  const wanted = folded(needle?.trim() ?? "");
  if (!wanted || !folded(text).includes(wanted)) return text;
  // Folding changes the length of some letters, so each folded one remembers where it came from.
  let whole = "";
  const sources = [];
  for (const { 0: letter, index } of text.matchAll(/.\p{M}*/gsu)) {
    whole += folded(letter);
    while (sources.length < whole.length) sources.push([index, index + letter.length]);
  }
  const parts = [];
  let done = 0;
  for (let at = whole.indexOf(wanted); at >= 0; at = whole.indexOf(wanted, at + wanted.length)) {
    const [start, end] = [Math.max(sources[at][0], done), sources[at + wanted.length - 1][1]];
    parts.push(text.slice(done, start), h("mark", text.slice(start, end)));
    done = end;
  }
  return [...parts, text.slice(done)];
}
