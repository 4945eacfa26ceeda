// Numbers and times as people read them. Times come in nanoseconds.

import { h } from "./dom.js";

export const number = (n) => n.toLocaleString("en");
export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
export const now = () => Date.now() * 1e6;

/** Whether a sentence only says what its example does. Each may be clipped at its own length. */
export function saysTheSame(why, example) {
  const [said, quoted] = [why, example].map((text) => text.replace(/…$/, ""));
  return said.startsWith(quoted) || (said !== why && quoted.startsWith(said));
}

export function duration(ns) {
  const seconds = Math.max(ns, 0) / 1e9;
  if (seconds < 0.001) return "<1 ms";
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export function clock(ns, precise = false) {
  const date = new Date(ns / 1e6);
  const time = date.toTimeString().slice(0, 8);
  return precise ? `${time}.${String(date.getMilliseconds()).padStart(3, "0")}` : time;
}

/** The time of day, with the date unless it is today's. */
export function moment(ns) {
  if (!ns) return "";
  const date = new Date(ns / 1e6);
  const today = date.toDateString() === new Date().toDateString();
  const day = today ? "" : `${date.toLocaleDateString("en", { month: "short", day: "numeric" })} `;
  return h("time", { title: date.toString() }, day + clock(ns));
}

/** How long a call took. For a running one, `tick` keeps it current. */
export function took({ start_ns, end_ns, outcome }) {
  if (end_ns) return duration(end_ns - start_ns);
  if (outcome !== "running") return "";
  return h("span", { dataset: { since: start_ns } }, duration(now() - start_ns));
}

export function tick() {
  for (const element of document.querySelectorAll("[data-since]")) {
    element.textContent = duration(now() - element.dataset.since);
  }
}

export function bytes(n) {
  return n < 2 ** 30 ? `${Math.round(n / 2 ** 20)} MiB` : `${(n / 2 ** 30).toFixed(1)} GiB`;
}

/** A generated id by its two ends, since either may be a time or a host. A chosen name stays whole. */
export const shortId = (id) =>
  /^[0-9a-f]{8}-?[0-9a-f-]{24,27}$/.test(id) ? `${id.slice(0, 8)}…${id.slice(-6)}` : id;

/** A name of any length, with its middle left out. Names differ at their ends. */
export function clipped(name, most = 60) {
  const letters = [...name];
  if (letters.length <= most) return name;
  return h(
    "span",
    { title: name },
    letters.slice(0, most / 2).join(""),
    "…",
    letters.slice(-most / 2).join(""),
  );
}

export const sum = (numbers) => numbers.reduce((total, n) => total + n, 0);
