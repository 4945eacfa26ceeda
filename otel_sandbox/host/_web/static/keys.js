// The keyboard. A control with `data-key` is pressed by that key.

import { callLink, currentRoute, get } from "./server.js";

const ROWS = "main a.lead, main a.row, main a.origin, main .terminal summary";

function moveFocus(step) {
  const rows = [...document.querySelectorAll(ROWS)].filter((row) => row.offsetParent);
  const index = rows.indexOf(document.activeElement);
  (index < 0 ? rows.at(step > 0 ? 0 : -1) : rows[index + step])?.focus();
}

async function openFailure(step) {
  const { calls } = await get("calls", { outcome: "failed", limit: 500 });
  const index = calls.findIndex((call) => call.span_id === currentRoute().parts[2]);
  const call = index < 0 ? calls[0] : calls.at((index + step) % calls.length);
  if (call) location.hash = callLink(call);
}

const ACTIONS = {
  j: () => moveFocus(1),
  k: () => moveFocus(-1),
  n: () => openFailure(1),
  p: () => openFailure(-1),
  u: () => history.back(),
  "/": () => (document.querySelector("[name=q]") ?? document.querySelector("#search")).select(),
};

export function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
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
