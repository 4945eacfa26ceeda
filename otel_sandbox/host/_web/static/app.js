// Shows the page that the address names, and keeps it current.

import { call, worker } from "./detail.js";
import { fill, h } from "./dom.js";
import { number, tick } from "./format.js";
import { onKey } from "./keys.js";
import { calls, output, workers } from "./lists.js";
import { overview } from "./overview.js";
import { currentRoute, get, keepToken, pageLink, remember } from "./server.js";

const PAGES = new Map(Object.entries({ call, calls, output, worker, workers }));
const POLL_MS = 500;
// Updates take at most about a fifth of the time, so an open page never starves the intake.
const REST_PER_WORK = 4;

const find = (selector) => document.querySelector(selector);
let shown;

function openPage() {
  const { token } = currentRoute().parameters;
  if (token) {
    keepToken(token);
    remember({ token: "" });
  }
  const { parts, parameters } = currentRoute();
  const [name, ...rest] = parts;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
  }
  shown = (PAGES.get(name) ?? overview)(rest, parameters);
  fill(find("main"), shown.element);
  scrollTo(0, 0);
  keepCurrent(shown);
}

async function keepCurrent(page) {
  let drawn;
  while (page === shown) {
    const began = performance.now();
    try {
      const { revision } = await get("revision");
      if (revision !== drawn) await update(page);
      drawn = revision;
      if (page === shown) report(null);
    } catch (error) {
      drawn = undefined;
      if (page !== shown) return;
      if (error.status === 401) return askForToken();
      report(error);
    }
    tick();
    const rest = Math.max(POLL_MS, (performance.now() - began) * REST_PER_WORK);
    await new Promise((resolve) => setTimeout(resolve, rest));
  }
}

async function update(page) {
  const status = await get("status");
  const failures = (status.calls.failed ?? 0) + status.worker_failures;
  Object.assign(find("#failure-count"), { hidden: !failures, textContent: number(failures) });
  await page.update(status);
  if (page === shown) document.title = `${page.title} · otel-sandbox`;
}

function report(error) {
  find("#trouble").hidden = !error;
  shown.element.hidden = error?.status === 404;
  if (!error) return;
  const sentence = `${error.message.replace(/^./, (first) => first.toUpperCase())}.`;
  fill(find("#trouble"), error.status ? sentence : "The view does not answer. Trying again…");
}

function askForToken() {
  const input = h("input", { type: "password", ariaLabel: "Read token", placeholder: "Read token" });
  const onsubmit = (event) => {
    event.preventDefault();
    keepToken(input.value.trim());
    openPage();
  };
  const form = h(
    "form.welcome",
    { onsubmit },
    h("h1", "This view needs its read token"),
    h("p", "Open the address that the view printed when it started, or paste the token from it."),
    h("div.bar", input, h("button", "Open")),
  );
  fill(find("main"), form);
  input.focus();
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
}

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const chosenTheme = () => localStorage.getItem("theme") ?? (systemIsDark.matches ? "dark" : "light");
systemIsDark.onchange = () => setTheme(chosenTheme());
find("#theme").onclick = () => {
  localStorage.setItem("theme", chosenTheme() === "dark" ? "light" : "dark");
  setTheme(chosenTheme());
};
find("#help").onclick = () => (find("#keys").open ? find("#keys").close() : find("#keys").showModal());
find("#keys").onclick = () => find("#keys").close();
find("#search").onkeydown = ({ key, target }) => {
  if (key !== "Enter") return;
  location.hash = pageLink(["output"], { q: target.value });
  target.value = "";
  target.blur();
};
addEventListener("keydown", onKey);
addEventListener("hashchange", openPage);
addEventListener("unhandledrejection", ({ reason }) => report(reason));
setTheme(chosenTheme());
openPage();
