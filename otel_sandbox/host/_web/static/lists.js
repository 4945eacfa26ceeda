// The pages that list calls, workers and all output, with their filters.

import { h } from "./dom.js";
import { OUTCOMES, callList, controls, growingList, workerList } from "./parts.js";
import { Terminal, jumpButtons } from "./terminal.js";

const WORKER_FILTER = "Worker";

export function calls(_, filters) {
  const list = growingList("calls", callList, filters);
  const make = controls(filters, list.update);
  const tools = make.choice("tool", "All tools", []);
  const bar = h(
    "div.bar",
    h("h1", "Calls"),
    make.chip("cause"),
    make.choice("outcome", "All outcomes", OUTCOMES),
    tools,
    make.text("worker", WORKER_FILTER),
  );
  return {
    title: "Calls",
    element: h("div", bar, list),
    update(status) {
      tools.offer(status.tools);
      return list.update();
    },
  };
}

export function workers(_, filters) {
  const list = growingList("workers", workerList, filters);
  const make = controls(filters, list.update);
  const bar = h(
    "div.bar",
    h("h1", "Workers"),
    make.chip("cause"),
    make.choice("outcome", "All outcomes", OUTCOMES),
    make.text("worker", WORKER_FILTER),
  );
  return { title: "Workers", element: h("div", bar, list), update: list.update };
}

export function output(_, filters) {
  const terminal = new Terminal("search", filters, "No output yet.");
  const make = controls(filters, () => terminal.toEnd());
  const tools = make.choice("tool", "All tools", []);
  const bar = h(
    "div.bar",
    make.text("q", "Search the text"),
    make.text("worker", WORKER_FILTER),
    tools,
    make.choice("stream", "All streams", ["stdout", "stderr"]),
    make.choice("outcome", "All outcomes", OUTCOMES),
    jumpButtons(terminal),
  );
  return {
    title: "Live output",
    element: h("div.fills", bar, terminal.element),
    update(status) {
      tools.offer(status.tools);
      return terminal.update();
    },
  };
}
