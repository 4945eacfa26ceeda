// Requests to the view, and the addresses of its pages.

// Storage belongs to one port. A cookie would also go to every other server on this host.
const TOKEN = "read-token";

function query(parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value || value === 0);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

async function request(name, parameters, token = localStorage.getItem(TOKEN)) {
  const headers = token ? { Authorization: `Bearer ${encodeURI(token)}` } : {};
  const response = await fetch(`api/${name}${query(parameters)}`, { headers }).catch(fail);
  if (response.ok) return response;
  const { message } = await response.json().catch(() => ({ message: response.statusText }));
  fail(Object.assign(new Error(message), { status: response.status }));
}

function fail(error) {
  throw Object.assign(error, { fromRequest: true });
}

export const get = async (name, parameters = {}) => (await request(name, parameters)).json();

/** Keeps the token only if the view takes it, so a wrong one never replaces a good one. */
export async function offerToken(token) {
  await request("revision", {}, token);
  localStorage.setItem(TOKEN, token);
}

export async function download(parameters) {
  const response = await request("download", parameters);
  save(await response.blob(), response.headers.get("Content-Disposition").split('"')[1]);
}

export function save(blob, name) {
  const link = Object.assign(document.createElement("a"), {
    download: name,
    href: URL.createObjectURL(blob),
  });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

export function pageLink(parts, parameters = {}) {
  return `#/${parts.map(encodeURIComponent).join("/")}${query(parameters)}`;
}

export const callLink = (call, more) => pageLink(["call", call.trace_id, call.span_id], more);
export const workerLink = (worker, more) => pageLink(["worker", worker], more);
export const rolloutLink = ({ id, span_id }) => pageLink(["rollout", id], { span: span_id });
export const groupLink = (fingerprint, more) => pageLink(["failure", fingerprint], more);

export function currentRoute() {
  const [path, search] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/s);
  // This decoder leaves a stray % as it is, where decodeURIComponent throws.
  const decode = (part) => new URLSearchParams(`_=${part.replace(/[+&]/g, encodeURIComponent)}`).get("_");
  return {
    parts: path.split("/").map(decode),
    parameters: Object.fromEntries(new URLSearchParams(search)),
  };
}

/** Puts a page's filters into its address, without a step in the history. */
export function remember(changes) {
  const { parts, parameters } = currentRoute();
  history.replaceState(history.state, "", pageLink(parts, { ...parameters, ...changes }));
}

/** Notes something of this visit, for Back and reload: a list's length, the scroll, the focus. */
export function note(changes) {
  history.replaceState({ ...history.state, ...changes }, "");
}
