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
    const focused = element.contains(document.activeElement) && document.activeElement.href;
    const before = new Map(
      named().map((old) => [old.dataset.name, { open: old.open, scrollTop: old.scrollTop }]),
    );
    fill(element, draw(data));
    const kept = named().filter((part) => before.has(part.dataset.name));
    // Folds first. Scrolling lays out the page, and a pane that was taller for a moment loses its place.
    for (const part of kept) part.open = before.get(part.dataset.name).open;
    for (const part of kept) part.scrollTop = before.get(part.dataset.name).scrollTop;
    if (focused) linkTo(focused, element)?.focus({ preventScroll: true });
    return true;
  };
  return element;
}

export const linkTo = (href, within) => [...within.querySelectorAll("a")].find((a) => a.href === href);

export function fold(name, open, summary, ...content) {
  return h("details", { open, dataset: { name } }, h("summary", summary), content);
}

/** The text, with every match of `needle` marked. */
export function marked(text, needle) {
  if (!needle) return text;
  const pattern = new RegExp(`(${needle.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "i");
  return text.split(pattern).map((part, i) => (i % 2 ? h("mark", part) : part));
}
