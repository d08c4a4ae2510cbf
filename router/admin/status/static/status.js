// Asks the router for its figures, and says so when they have gone stale.

import { drawMisses, drawReplicas, drawTenants } from "./fleet.js";
import { span } from "./format.js";
import { drawOverview, drawState, drawTiles } from "./overview.js";
import { drawDecisions, drawRequests } from "./requests.js";
import { lock, onToken, Refused, setLocked, tokenHeaders } from "./token.js";

const STALE_AFTER_MS = 3000;
const GIVE_UP_AFTER_MS = 15_000;

const byId = (id) => document.getElementById(id);
const [search, onlyFailed, replicaFilter, tenantFilter] = ["search", "only-failed", "replica-filter", "tenant-filter"].map(byId);
const expanded = new Map();

let status;
let answeredAt;
let pointer;
let listed = [];
let isUnanswered = false; // a new search, which a refresh may overtake
let searches = 0;

async function ask(path, query) {
  const reply = await fetch(`${path}?${new URLSearchParams(query)}`, { cache: "no-store", headers: tokenHeaders(), signal: AbortSignal.timeout(GIVE_UP_AFTER_MS) });
  if (reply.status === 401 || reply.status === 403) {
    await lock(reply);
    throw new Refused();
  }
  if (!reply.ok) throw new Error(`${path} answered ${reply.status}`);
  return reply.json();
}

function drawTables() {
  if (!status) return;
  drawReplicas(status, replicaFilter.value, expanded);
  drawTenants(status, tenantFilter.value, expanded);
  drawMisses(status);
}

function drawStale() {
  document.body.classList.add("stale");
  drawState("bad", "Not answering");
  byId("stale").hidden = false;
  byId("stale").textContent = status
    ? `The router does not answer. These figures are ${span((Date.now() - answeredAt) / 1000)} old.`
    : "The router does not answer.";
}

/** A router that is frozen accepts the connection and says nothing, so silence counts as much as an error. */
async function refresh() {
  const askedAt = Date.now();
  const isStale = () => !byId("stale").hidden || Date.now() - askedAt > STALE_AFTER_MS;
  const watch = setInterval(() => isStale() && drawStale(), 500);
  try {
    status = await ask("status", { tenant: tenantFilter.value.trim() });
  } catch (error) {
    if (!(error instanceof Refused)) return drawStale();
    byId("stale").hidden = true;
    return drawState("note", "Locked");
  } finally {
    clearInterval(watch);
  }
  answeredAt = Date.now();
  setLocked(false);
  document.body.classList.remove("stale");
  byId("stale").hidden = true;
  drawOverview(status);
  drawTiles(status, pointer);
  drawDecisions(status);
  drawTables();
  findRequests(false);
}

/** No row comes or goes while someone is using the list. */
function isReading() {
  const list = byId("requests");
  const selection = getSelection();
  if (!selection.isCollapsed && list.contains(selection.anchorNode)) return true;
  return list.matches(":has([open], :focus-visible)") || (list.matches(":hover") && matchMedia("(hover)").matches && !!list.querySelector("details"));
}

async function askForRequests(query) {
  const found = await ask("requests", query).catch(() => null);
  for (const request of found?.requests ?? []) {
    request.arrivedAt = listed.find(({ key }) => key === request.key)?.arrivedAt ?? Date.now() - 1000 * request.age_s;
  }
  return found;
}

/** The same rows, brought up to date. One that was under way may have left the answer, and is then asked for by its id. */
async function updated(fresh) {
  const current = async (old) => {
    const isSame = ({ key }) => key === old.key;
    if (!old.state) return old;
    return fresh.find(isSame) ?? (await askForRequests({ q: old.id, exact: 1 }))?.requests.find(isSame) ?? old;
  };
  return Promise.all(listed.map(current));
}

async function findRequests(isAsked) {
  const number = ++searches;
  const query = { q: search.value.trim(), failed: Number(onlyFailed.checked) };
  isUnanswered ||= isAsked;
  const found = await askForRequests(query);
  if (!found || number !== searches) return;
  const isNew = isUnanswered || !listed.length;
  const requests = !isNew && isReading() ? await updated(found.requests) : found.requests;
  if (number !== searches) return;
  const [first] = requests;
  const isWanted = query.q && isNew && (requests.length === 1 || first?.id === query.q);
  [listed, isUnanswered] = [requests, false];
  drawRequests({ ...found, requests }, Boolean(query.q || query.failed), isWanted ? first.key : null);
}

async function keepRefreshing() {
  try {
    if (!document.hidden || !status) await refresh();
  } finally {
    // A large fleet costs the router more to describe, so it is asked less often.
    setTimeout(keepRefreshing, 1000 + Math.min(2000, 3 * (status?.replicas ?? 0)));
  }
}

function followLink() {
  const id = new URLSearchParams(location.hash.slice(1)).get("request");
  if (id == null) return;
  search.value = id;
  onlyFailed.checked = false;
  findRequests(true).then(() => search.scrollIntoView({ block: "start" }));
}

search.addEventListener("input", () => {
  const text = search.value.trim();
  history.replaceState(null, "", text ? `#${new URLSearchParams({ request: text })}` : location.pathname);
  findRequests(true);
});
onlyFailed.addEventListener("change", () => findRequests(true));
replicaFilter.addEventListener("input", drawTables);
for (const type of ["pointermove", "pointerleave"]) {
  byId("tiles").addEventListener(type, ({ target, clientX }) => {
    const box = target.closest(".chart")?.getBoundingClientRect();
    const before = pointer;
    pointer = box && { id: target.closest(".tile").id, along: Math.min(1, (clientX - box.left) / box.width) };
    if (pointer || before) drawTiles(status, pointer);
  });
}
addEventListener("hashchange", followLink);
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("[type=search], [type=password]")) return;
  event.preventDefault();
  search.focus();
  search.scrollIntoView({ block: "start" });
});
addEventListener("click", ({ target }) => {
  const { method, group, rows, replica } = target.dataset;
  if (target.closest("a.search")?.hash === location.hash) followLink();
  if (method != null) byId("method").showModal();
  if (replica != null) replicaFilter.value = replica;
  if (group != null) expanded.set(group, Number(rows));
  if (replica != null || group != null) drawTables();
});

onToken(() => refresh().then(followLink));
keepRefreshing().then(followLink);
