// Names come from outside, so they only ever enter the page as text nodes.

const REASON_TONES = { warm: "good", overload: "warn" };

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

const count = (value) => (value == null ? "–" : Math.round(value).toLocaleString("en"));

function bar(share) {
  if (share == null) return "–";
  const progress = element("progress", "");
  progress.value = share;
  return element("span", "", progress, `${Math.round(100 * share)}%`);
}

function state(replica) {
  const text = replica.problem ? `${replica.state}: ${replica.problem}` : replica.state;
  return element("span", replica.healthy ? "good" : "bad", text);
}

function promptAdvice(model) {
  const adopted = model.prompt_check === "adopted";
  const outcome = adopted ? "and the router now does the same" : "so hits may be mispredicted";
  const text = `A replica renders ${model.name} differently, ${outcome}: ${model.prompt_advice}.`;
  return element("p", adopted ? "warn" : "bad", text);
}

const REPLICA_COLUMNS = [
  ["Replica", "", (r) => r.name],
  ["Health", "", state],
  ["Models", "", (r) => r.models.join(", ")],
  ["In flight", "number", (r) => count(r.requests)],
  ["Tokens to prefill", "number", (r) => count(r.prefill_tokens)],
  ["Cache fill", "", (r) => bar(r.cache_tokens ? r.cache_tokens_held / r.cache_tokens : null)],
  ["Token reuse", "", (r) => bar(r.token_reuse)],
];

const DECISION_COLUMNS = [
  ["Route", "", (d) => d.route],
  ["Tenant", "", (d) => d.tenant ?? "–"],
  ["Replica", "", (d) => d.replica],
  ["Reason", "", (d) => element("span", REASON_TONES[d.reason] ?? "", d.reason)],
  ["Status", "number", (d) => element("span", d.status < 400 ? "" : "bad", String(d.status))],
  ["Prompt tokens", "number", (d) => count(d.prompt_tokens)],
  ["Predicted cached", "number", (d) => count(d.predicted_cached)],
  ["Cached", "number", (d) => count(d.cached)],
  ["First token, ms", "number", (d) => count(d.first_token_ms)],
];

function fill(id, columns, rows) {
  const head = element("tr", "", ...columns.map(([title, kind]) => element("th", kind, title)));
  const body = rows.map((row) =>
    element("tr", "", ...columns.map(([, kind, cell]) => element("td", kind, cell(row)))),
  );
  document.getElementById(id).replaceChildren(element("thead", "", head), element("tbody", "", ...body));
}

async function refresh() {
  const summary = document.getElementById("summary");
  try {
    const fleet = await (await fetch("fleet")).json();
    const up = fleet.replicas.filter((replica) => replica.healthy).length;
    summary.className = fleet.unready ? "bad" : "";
    summary.textContent = [
      fleet.unready || "ready",
      `policy ${fleet.policy}`,
      `${up} of ${fleet.replicas.length} replicas up`,
      `${fleet.queue.requests} queued`,
      `Redis ${fleet.redis}`,
    ].join(" · ");
    const differing = fleet.models.filter((model) => model.prompt_advice && model.name === model.base);
    document.getElementById("prompts").replaceChildren(...differing.map(promptAdvice));
    fill("replicas", REPLICA_COLUMNS, fleet.replicas);
    fill("recent", DECISION_COLUMNS, fleet.recent);
  } catch {
    summary.className = "bad";
    summary.textContent = "The router does not answer; the figures below are old.";
  }
  setTimeout(refresh, 1000);
}

refresh();
