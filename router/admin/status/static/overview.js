// The top of the page: the router's state, what needs a person, and the last minutes.

import { chart } from "./charts.js";
import { draw, h, searchLink, table, withCode } from "./dom.js";
import { NONE, count, duration, milliseconds, percent, plural, short, span } from "./format.js";

const FLEET = "fleet";
const ROUTER = "this router";
const PROBLEMS_SHOWN = 4;
const SLOW_START_MS = 10_000;

const STATES = { closed: "up but closed to tenants", unproved: "not yet open to tenants", "no metrics": "without metrics", "no key": "wanting a key" };
const SOURCES = { gpu: "GPU", cpu: "CPU", disk: "disk", peer: "peers", other: "a KV store" };

export function drawOverview(status) {
  const serious = status.problems.filter((problem) => problem.level !== "note");
  const [tone, text] = status.unready
    ? ["bad", `Not ready: ${status.unready}`]
    : serious.length
      ? [serious[0].level, `Serving, with ${plural(serious.length, "problem")}`]
      : ["good", "Healthy"];
  drawState(tone, text);
  const redis = { off: "no Redis", away: "Redis away", up: `Redis, with ${plural(status.other_routers, "other router")}` };
  draw("summary", [status.router, `up ${span(status.uptime_s)}`, `policy ${status.policy}`, redis[status.redis]].join(" · "));
  drawProblems(status.problems);
  draw("savings", status.savings.length > 0 && table("plain", SAVINGS_COLUMNS, status.savings, (row) => row.model));
}

/** `pointer` has the `id` of the tile whose chart it is over, and how far `along`. */
export function drawTiles(status, pointer) {
  const tiles = [health, requests, errors, firstToken, reuse, savings, queue, conversations];
  draw("tiles", tiles.map((describe) => tile(status, describe(status), pointer)));
}

export function drawState(tone, text) {
  draw("state", h(`span.pill.${tone}`, text));
  document.title = tone === "good" ? "warmroute" : `${text} · warmroute`;
}

function drawProblems(problems) {
  const item = ({ level, subject, text, fix, search }) =>
    h(
      `div.problem.${level}`,
      // Without its figures, an entry keeps its place from one redraw to the next.
      { "data-key": `${subject}${text}`.replace(/\d[\d,.]*/g, "") },
      h("b", subject),
      h("p", text, " ", h("span.fix", withCode(fix)), search && [" ", searchLink(search, "Show requests")]),
    );
  const rest = problems.slice(PROBLEMS_SHOWN);
  draw(
    "problems",
    problems.slice(0, PROBLEMS_SHOWN).map(item),
    rest.length > 0 && h("details", h("summary", `${rest.length} more`), rest.map(item)),
  );
}

function tile(status, { id, title, scope, window, value, unit, note, tone, series, format, top, explained }, pointer) {
  const { history } = status;
  return h(
    `article.card.tile.${tone ?? "calm"}`,
    { id },
    h("h3", title, explained && h("button", { type: "button", "data-method": "", "aria-label": `How ${title.toLowerCase()} is measured` }, "?")),
    h("p.scope", `${scope} · ${window}`),
    h("p.value", h("b", value), unit && value !== NONE && ` ${unit}`),
    h("p.detail", note),
    chart(history.age_s, series.map((name) => history[name]), format, top, pointer?.id === id ? pointer.along : null),
  );
}

const now = (status) => `last ${span(Math.min(15, status.now.seconds))}`;
const lately = (status) => span(Math.min(600, status.lately.seconds));

function health(status) {
  const states = {};
  for (const group of status.groups) for (const { state } of group.replicas) states[state] = (states[state] ?? 0) + 1;
  const others = Object.entries(states).filter(([state]) => state !== "up");
  const levels = status.groups.flatMap((group) => group.replicas.map((replica) => replica.level));
  return {
    id: "health", title: "Replicas up", scope: FLEET, window: "now",
    value: count(status.replicas_up), unit: `of ${count(status.replicas)}`,
    note: others.map(([state, number]) => `${number} ${STATES[state] ?? state}`).join(", ") || (status.replicas ? "All take traffic" : "None found"),
    tone: levels.includes("bad") || !status.replicas_up ? "bad" : levels.includes("warn") ? "warn" : "good",
    series: ["replicas_up"], format: count, top: Math.max(1, status.replicas),
  };
}

const requests = (status) => ({
  id: "rate", title: "Requests", scope: ROUTER, window: now(status),
  value: short(status.now.requests_per_s), unit: "a second",
  note: `${count(status.in_flight)} in flight · ${short(status.lately.requests)} in ${lately(status)}`,
  series: ["requests_per_s"], format: short, top: 1,
});

function errors(status) {
  const { failed, hung_up } = status.lately;
  const [commonest] = status.failures;
  const kind = commonest && `${status.failures.length > 1 ? ", most often" : ":"} ${commonest[0]}`;
  return {
    id: "errors", title: "Errors", scope: ROUTER, window: now(status),
    value: percent(status.now.requests ? status.now.failed / status.now.requests : null),
    note: [failed ? `${short(failed)} in ${lately(status)}${kind}` : `None in ${lately(status)}`, hung_up > 0 && ` · ${short(hung_up)} hung up`],
    tone: status.now.failed ? "bad" : "calm",
    series: ["failed_share"], format: percent, top: 0.05,
  };
}

function firstToken(status) {
  const { first_token_p50_ms: p50, first_token_p90_ms: p90, first_token_p99_ms: p99, engine_wait_ms: wait } = status.now;
  const earlier = status.lately.first_token_p50_ms;
  const without =
    earlier != null ? `p50 ${milliseconds(earlier)} over ${lately(status)}`
    : wait != null ? `No streams; engines took ${milliseconds(wait)} on average`
    : status.under_way.waiting ? "No stream has had a token yet"
    : "No streams yet";
  const atLeast = (rank) => (status.now.first_token_at_least.includes(`first_token_p${rank}_ms`) ? "≥\u00a0" : "");
  return {
    id: "first-token", title: "First token", scope: ROUTER, window: now(status), explained: true,
    value: atLeast(50) + milliseconds(p50), unit: "p50", tone: p90 >= SLOW_START_MS ? "warn" : "calm",
    note: p50 == null ? without : [h("span.key"), `p90\u00a0${atLeast(90)}${milliseconds(p90)} · p99\u00a0${atLeast(99)}${milliseconds(p99)}`],
    series: ["first_token_p50_ms", "first_token_p90_ms"], format: milliseconds, top: 1,
  };
}

function reuse(status) {
  const name = status.unscraped && !status.lately.prompt_tokens ? "reported_reuse" : "token_reuse";
  const { cached_by_source: sources, prompt_tokens: tokens } = status.now;
  const parts = Object.entries(sources).map(([source, hits]) => `${SOURCES[source]} ${percent(hits / tokens)}`);
  const notes = [
    status.lately[name] == null ? (status.unscraped ? "Not reported" : "No prompts yet") : `${percent(status.lately[name])} over ${lately(status)}`,
    Object.keys(sources).some((source) => source !== "gpu") && `now ${parts.join(", ")}`,
    status.unscraped > 0 && `${count(status.unscraped)} without counters`,
  ];
  return {
    id: "reuse", title: "Token reuse", scope: name === "token_reuse" ? FLEET : ROUTER, window: now(status), explained: true,
    value: percent(status.now[name]), note: notes.filter(Boolean).join(" · "), tone: "warm",
    series: [name], format: percent, top: 1,
  };
}

function savings(status) {
  const seconds = status.savings.reduce((sum, model) => sum + model.seconds, 0);
  const assumed = status.savings.some((model) => model.is_assumed) ? ", at an assumed speed" : "";
  const isUnknown = status.unscraped && !status.lately.prompt_tokens;
  return {
    id: "saved", title: "Saved by the cache", scope: FLEET, window: `last ${lately(status)}`, explained: true,
    value: isUnknown ? NONE : short(status.lately.cached_tokens), unit: "tokens",
    note: isUnknown ? "The replicas' counters cannot be read" : seconds ? ["About ", h("b", duration(seconds)), ` of GPU time${assumed}`] : "No hits yet",
    tone: "warm", series: ["cached_tokens_per_s"], format: (rate) => `${short(rate)}/s`, top: 1,
  };
}

const longest = (status, state) => status.under_way[state] && `Longest wait ${duration(status.under_way[state].longest_s)}`;
const joined = (...notes) => notes.filter(Boolean).join(" · ");

const queue = (status) => ({
  id: "queue", title: "Queue", scope: ROUTER, window: "now",
  value: count(status.queued), unit: "queued",
  note:
    joined(
      longest(status, "queued"),
      status.queued_tokens > 0 && status.queued > 0 && `${short(status.queued_tokens)} tokens to compute`,
      status.engine_queued > 0 && `${count(status.engine_queued)} in the replicas' own queues`,
    ) || "No request is queued",
  tone: status.queued ? "warn" : "calm",
  series: ["queued"], format: count, top: 5,
});

const conversations = (status) => ({
  id: "held", title: "Conversations", scope: ROUTER, window: "now",
  value: count(status.held), unit: "held",
  note: status.held == null ? "Holding is off" : joined(longest(status, "held"), `Fleet: ${count(status.conversations)} running, in ${percent(status.cache_pressure)} of its cache`),
  tone: status.held ? "warn" : "calm",
  series: ["held"], format: count, top: 5,
});

const SAVINGS_COLUMNS = [
  ["Model", "name", (row) => row.model],
  ["Cached tokens", "number", (row) => count(row.tokens)],
  ["Tokens a second", "number", (row) => `${count(row.tokens_per_s)}${row.is_assumed ? " (assumed)" : ""}`],
  ["GPU time", "number", (row) => duration(row.seconds)],
];
