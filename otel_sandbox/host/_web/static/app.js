// Shows the page that the address names, and keeps it current.

import { call, worker } from "./detail.js";
import { fill, region } from "./dom.js";
import { failure } from "./failures.js";
import { tick } from "./format.js";
import { calls, output, rollouts, workers } from "./lists.js";
import { notePlace, noteWalk, onKey, restorePlace } from "./navigation.js";
import { drawNotices, tokenForm, whatIsWrong } from "./notices.js";
import { overview } from "./overview.js";
import { currentRoute, get, offerToken, pageLink, remember } from "./server.js";
import { rollout } from "./story.js";

const PAGES = new Map(Object.entries({ call, calls, failure, output, rollout, rollouts, worker, workers }));
const POLL_MS = 500;
// Updates take at most about a fifth of the time, so an open page never starves the intake.
const REST_PER_WORK = 4;
const SCROLL_PAUSE_MS = 150;

const find = (selector) => document.querySelector(selector);
const notices = region("div", drawNotices);
let shown;
let placed = false; // the page is where the reader left it, so its place may be noted again

async function openPage() {
  const { token } = currentRoute().parameters;
  let wrongToken;
  shown = undefined;
  placed = false;
  if (token) {
    remember({ token: "" });
    wrongToken = await offerToken(token).catch(whatIsWrong);
  }
  const { parts, parameters } = currentRoute();
  const [name, ...rest] = parts;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
  }
  shown = (PAGES.get(name) ?? overview)(rest, parameters);
  fill(find("main"), shown.element);
  scrollTo(0, 0);
  keepCurrent(shown, wrongToken);
}

async function keepCurrent(page, wrongToken) {
  let drawn, started;
  while (page === shown) {
    const began = performance.now();
    try {
      const polled = await get("revision");
      // A view that was started anew may have another store, where nothing shown holds.
      if ((started ??= polled.started) !== polled.started && page === shown) return openPage();
      const state = JSON.stringify(polled);
      if (state !== drawn || page.stale) {
        page.stale = false;
        const status = { ...(await get("status")), ...polled };
        if (page === shown) await update(page, status);
      }
      drawn = state;
      if (page === shown) report(null);
    } catch (error) {
      drawn = undefined;
      if (page !== shown) return;
      if (error.status === 401) return askForToken(wrongToken);
      report(error);
    }
    tick();
    const rest = Math.max(POLL_MS, (performance.now() - began) * REST_PER_WORK);
    await new Promise((resolve) => setTimeout(resolve, rest));
  }
}

async function update(page, status) {
  const { loading, problems, problem_count, removed } = status;
  notices.show({ loading, problems, problem_count, removed });
  await page.update(status);
  if (page !== shown) return;
  document.title = `${page.title} · otel-sandbox`;
  if (placed) return;
  if (history.state?.top === undefined) page.opened?.();
  else restorePlace();
  placed = true;
}

function keepPlace(clicked) {
  if (placed) notePlace(clicked);
}

function onClick(event) {
  const link = event.target.closest("a");
  noteWalk(shown);
  keepPlace(link);
  // The browser does nothing for a link to where it is, though the reader may have scrolled away.
  if (link?.href !== location.href || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  history.replaceState(null, "");
  openPage();
}

function report(error) {
  find("#trouble").hidden = !error;
  // It keeps its layout, so that it can scroll to a line as soon as that arrives.
  shown?.element.classList.toggle("absent", error?.status === 404);
  if (!error) return;
  if (shown) shown.stale = true;
  const sentence = `${error.message.replace(/^./, (first) => first.toUpperCase())}.`;
  fill(
    find("#trouble"),
    error.status ? sentence : "The view does not answer, so this page may be out of date. Trying again…",
  );
}

function askForToken(wrongToken) {
  report(null);
  fill(find("main"), tokenForm(wrongToken, openPage));
  find("main input").focus();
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
find("#notices").append(notices);

// Browsers limit how often the history may be written, so the place is noted only after a pause.
let noteTimer;
for (const event of ["scroll", "focusin"]) {
  addEventListener(
    event,
    () => {
      clearTimeout(noteTimer);
      noteTimer = setTimeout(keepPlace, SCROLL_PAUSE_MS);
    },
    { capture: true },
  );
}
// After Back, the history is at another page before `hashchange` tells of it.
addEventListener("popstate", () => clearTimeout(noteTimer));
addEventListener("click", onClick, { capture: true });
addEventListener("beforeunload", () => keepPlace());
history.scrollRestoration = "manual";

addEventListener("keydown", (event) => {
  noteWalk(shown);
  onKey(event);
});
addEventListener("hashchange", openPage);
addEventListener("unhandledrejection", (event) => {
  if (event.reason.fromRequest) event.preventDefault();
  report(event.reason);
});
setTheme(chosenTheme());
openPage();
