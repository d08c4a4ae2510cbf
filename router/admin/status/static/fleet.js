// Replicas by model and role, tenants, and why their prompts missed.

import { bar } from "./charts.js";
import { draw, h, table, withCode } from "./dom.js";
import { NONE, count, duration, percent, plural, short, span, wholePercent } from "./format.js";

const ROWS_SHOWN = 12;
const ROWS_MORE = 50; // hundreds of rows at once would make every redraw slow
const ORDER = { bad: 0, warn: 1, note: 2, good: 3 };
const ROLES = { prefill: "prefill", decode: "decode" };
const byName = new Intl.Collator("en", { numeric: true }).compare;

const meter = (share, tone, text) => h("div.meter", h("span", text), share != null && bar(share, tone));

const backlog = ({ waiting, wait_s }) => wait_s >= 2 && h("p", `${count(waiting)} in its own queue, where waits are over ${span(wait_s)}.`);

/** The rows to show, and a button for more. `expanded` has the number that was asked for, by key. */
function paged(rows, key, expanded) {
  const shown = rows.slice(0, expanded.get(key) ?? ROWS_SHOWN);
  const more = Math.min(ROWS_MORE, rows.length - shown.length);
  const attributes = { type: "button", "data-group": key, "data-rows": more ? shown.length + more : ROWS_SHOWN };
  return [shown, rows.length > ROWS_SHOWN && h("button.more", attributes, more ? `Show ${more} more` : "Show fewer")];
}

export function drawReplicas(status, filter, expanded) {
  const text = filter.trim().toLowerCase();
  const cards = status.groups.map((group) => {
    const holdsText = (replica) => [replica.name, replica.state, group.model, ROLES[group.role]].join(" ").toLowerCase().includes(text);
    const rows = group.replicas.filter(holdsText).sort((a, b) => ORDER[a.level] - ORDER[b.level] || byName(a.name, b.name));
    return rows.length > 0 && groupCard(group, rows, expanded, status.split_above_tokens);
  });
  draw("replicas", cards.some(Boolean) ? cards : h("p.card.empty", text ? "No replica matches." : "No replica has been found."));
}

function groupCard(group, rows, expanded, splitAbove) {
  const key = `${group.role} ${group.model}`;
  const busiest = Math.max(...group.replicas.map((replica) => replica.share ?? 0)) || 1;
  const scope = group.requests_of === "fleet" ? "fleet" : "this router";
  const facts = [plural(group.replicas.length, "replica"), group.adapters > 0 && plural(group.adapters, "adapter")];
  if (group.replicas.length > ROWS_SHOWN) facts.push("a square each, stronger where it takes more requests");
  if (group.role === "prefill") facts.push(`for prompts with over ${count(splitAbove)} uncached tokens`);
  const columns = [
    ["Replica", "name", (r) => [h("b", r.name), r.notes.map((note) => h("p", note)), backlog(r), r.failed_attempts > 0 && h("p", `${plural(r.failed_attempts, "attempt")} failed here in the last minute.`)]],
    ["State", "state", (r) => h(`span.pill.${r.level}`, r.state)],
    [["Share of requests", `${scope} · last minute`], "wide", (r) => meter(r.share && r.share / busiest, "calm", percent(r.share))],
    [["Token reuse", "fleet · last 15 s"], "wide", (r) => meter(r.token_reuse, "warm", percent(r.token_reuse))],
    [["Cache fill", "estimated"], "tiers", (r) => (r.tiers.length ? r.tiers.map(tier) : NONE)],
    [["In flight", "fleet"], "number", (r) => count(r.in_flight)],
    [["To prefill", "tokens"], "number", (r) => short(r.prefill_tokens)],
  ];
  const [shown, button] = paged(rows, key, expanded);
  return h(
    "div.card.group",
    { "data-key": key },
    h(
      "div.title",
      h("h3", group.model || "Model not known"),
      ROLES[group.role] && h("span.tag", ROLES[group.role]),
      h("span.faint", facts.filter(Boolean).join(" · ")),
      h("small.narrow", `Shares are ${scope === "fleet" ? "the fleet" : scope}'s last minute, and reuse the last 15\u00a0s.`),
    ),
    group.replicas.length > ROWS_SHOWN && map(group.replicas, busiest),
    table("rows", columns, shown, (replica) => replica.name),
    button,
  );
}

function tier({ name, held, tokens, is_assumed }) {
  const size = `${is_assumed ? "assumed " : ""}${short(tokens)}`;
  return h("div.meter", h("span", wholePercent(Math.min(1, held / tokens))), bar(held / tokens, "plain"), h("small", `${name}, ${size}`));
}

/** A square for each replica of a large group. */
function map(replicas, busiest) {
  const square = (replica) => {
    const tone = replica.level === "good" ? `load${Math.ceil((4 * replica.share) / busiest)}` : replica.level;
    return h(`i.${tone}`, { "data-replica": replica.name, title: `${replica.name}: ${replica.state}, ${percent(replica.share)} of requests` });
  };
  return h("div.map", { "aria-hidden": true }, replicas.toSorted((a, b) => byName(a.name, b.name)).map(square));
}

const limit = ({ used, most, unit, refused }) =>
  h(
    "div.meter",
    bar(used / most, refused ? "bad" : used >= 0.9 * most ? "warn" : "plain"),
    h("span", `${short(used)} of ${short(most)} ${unit}`, refused > 0 && h("span.bad", ` · ${short(refused)} refused`)),
  );

const LIMITS_COUNT = {
  up: "Limits by the minute count all routers.",
  away: "Redis is away, so limits by the minute miss what other routers have used since, and this router keeps to its last share.",
  off: "With no Redis, each router counts limits by itself.",
};

const TENANT_COLUMNS = [
  ["Tenant", "name", (t) => [h("b", t.name), t.priority && t.priority !== "normal" && h("span.tag", `${t.priority} priority`)]],
  ["Requests", "number", (t) => count(t.requests)],
  ["Failed", "number", (t) => h(t.failed ? "span.bad" : "span", count(t.failed))],
  ["Waiting now", "number", (t) => count(t.waiting)],
  ["Prompt tokens", "number", (t) => short(t.prompt_tokens)],
  ["Output tokens", "number", (t) => short(t.output_tokens)],
  ["Token reuse", "wide", (t) => meter(t.token_reuse, "warm", percent(t.token_reuse))],
  ["Limits", "limits", (t) => (t.limits.length ? t.limits.map(limit) : h("span.faint.none", "None"))],
];

export function drawTenants(status, filter, expanded) {
  const { tenants, tenant_count: total } = status;
  document.getElementById("tenant-filter").hidden = !filter && Math.max(total, tenants.length) <= ROWS_SHOWN;
  if (!status.has_tenants) {
    return draw("tenants", h("p.card.empty", withCode("Callers are not kept apart: all share one cache. List `tenants` to give each its own.")));
  }
  if (!tenants.length) return draw("tenants", h("p.card.empty", filter ? "No tenant matches." : "No tenant has called."));
  const [shown, button] = paged(tenants, "tenants", expanded);
  const which = shown.length < total && !filter ? `${shown.length} of ${count(total)}: those with failures first, then the busiest. ` : "";
  draw(
    "tenants",
    h(
      "div.card.group",
      h("div.title", h("span.faint", `${which}This router's last minute. ${LIMITS_COUNT[status.redis]}`)),
      table("rows", TENANT_COLUMNS, shown, (tenant) => tenant.name),
      button,
    ),
  );
}

const MISS_COLUMNS = [
  ["Tenant", "name", (row) => h("b", row.tenant || "All callers")],
  ["Cause", "limits", (row) => `${row.text}${row.changed_at == null ? "" : `, near token ${count(row.changed_at)}`}`],
  ["GPU time", "number", (row) => duration(row.gpu_s)],
  ["Tokens", "number", (row) => short(row.tokens)],
  ["Of its misses", "number", (row) => percent(row.share)],
  ["What to do", "limits", (row) => h("span.fix", withCode(row.fix))],
];

export function drawMisses({ misses }) {
  if (!misses.length) return draw("misses", h("p.card.empty", "Only new text has missed the cache in the last ten minutes."));
  const title = h("div.title", h("span.faint", "This router's last ten minutes, costliest first. New text is left out."));
  draw("misses", h("div.card.group", title, table("rows", MISS_COLUMNS, misses, (row) => `${row.tenant} ${row.cause}`)));
}
