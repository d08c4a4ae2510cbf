// Finished requests, each with its timeline and its reason.

import { bar } from "./charts.js";
import { draw, h, withCode } from "./dom.js";
import { NONE, count, milliseconds, percent, span } from "./format.js";

const CLIENT_GONE = 499;
const REASON_TONES = { warm: "warm", overload: "warn", overdue: "warn" };
const HEADINGS = ["Ended", "Id", "Status", "Tenant", "Replica", "Reason", "Cached", "First token", "Total"];

export function drawDecisions({ reasons, aliases, failures, lately }) {
  const total = reasons.reduce((sum, [, number]) => sum + number, 0);
  const sides = Map.groupBy(aliases, ([alias]) => alias);
  const split = ([alias, models]) => {
    const all = models.reduce((sum, side) => sum + side[2], 0);
    return h("span", h("b", alias), " → ", models.map(([, model, number]) => `${model} ${percent(number / all)}`).join(", "));
  };
  const failure = ([status, code, number]) => h("span", h("span.tag.bad", `${status} ${code || "from a replica"}`), ` ${count(number)}`);
  draw(
    "decisions",
    total > 0 && h("p", h("span.faint", "Placed in the last minute"), reasons.map(([reason, number]) => h("span", tag(reason), ` ${percent(number / total)}`))),
    failures.length > 0 && h("p", h("span.faint", `Failed in the last ${span(Math.min(600, lately.seconds))}`), failures.slice(0, 8).map(failure)),
    sides.size > 0 && h("p", h("span.faint", "Aliases"), [...sides].map(split)),
  );
}

const tag = (reason) => h(`span.tag.${REASON_TONES[reason] ?? "plain"}`, reason.replace("_", " "));

/** With `isFound`, a lone match is shown open. */
export function drawRequests({ requests, reach_s, askedAt }, isSearch, isFound) {
  const reach = `this router's last ${span(reach_s)}`;
  const nothing = isSearch ? `No request in ${reach} matches. It may have gone through another router.` : `No request in ${reach}.`;
  draw(
    "requests",
    requests.length > 0 && h("div.request-row.headings", { "data-key": "headings", "aria-hidden": true }, HEADINGS.map((name) => h("span", name))),
    requests.map((request) => row(request, askedAt, isFound && requests.length === 1)),
    h("p.empty", { "data-key": "reach" }, requests.length ? `The newest first; the list waits while you point at it or have a row open. A search covers ${reach}.` : nothing),
  );
}

function row(request, askedAt, isOpen) {
  const { status, prompt_tokens: prompt, cached } = request;
  const tone = status == null || status === CLIENT_GONE ? "note" : status < 400 ? "good" : "bad";
  const began = new Date(askedAt - 1000 * request.age_s);
  const clock = (date) => date.toLocaleTimeString("en-GB");
  return h(
    "details.request",
    { "data-key": request.key, open: isOpen ? "" : null },
    h(
      "summary.request-row",
      h("span.faint", status == null ? NONE : clock(new Date(+began + request.total_ms))),
      h("code", request.id),
      h("span", h(`span.pill.${tone}`, status == null ? "running" : String(status))),
      h("span", request.tenant ?? NONE),
      h("span", request.replica ?? NONE),
      h("span", request.error ? h("span.bad", request.error) : request.reason ? tag(request.reason) : NONE, request.attempts && h("small", ` ×${request.attempts}`)),
      h("span", percent(prompt && cached != null ? cached / prompt : null)),
      h("span", milliseconds(request.first_token_ms)),
      h("span", milliseconds(request.total_ms)),
    ),
    story(request, clock(began)),
  );
}

function story(request, began) {
  const whole = request.total_ms || 1;
  const step = ({ kind, text, start_ms, ms }) =>
    h("li", h("span", text), bar(Math.max(0.006, ms / whole), kind, Math.min(0.994, start_ms / whole)), h("span", milliseconds(ms)));
  const tokens = (number) => (number == null ? null : `${count(number)} tokens`);
  const facts = {
    Id: h("code", request.id),
    Arrived: began,
    Route: request.route,
    Model: request.model && (request.alias ? `${request.model}, as ${request.alias}` : request.model),
    Tenant: request.tenant,
    Replica: request.replica,
    Error: request.error,
    Prompt: tokens(request.prompt_tokens),
    Cached: request.replica && request.prompt_tokens && `${tokens(request.cached) ?? "not reported"}; ${count(request.predicted_cached)} predicted`,
    Output: tokens(request.output_tokens),
  };
  return h(
    "div.story",
    h(
      "div",
      request.outcome && h("p", h("b", request.outcome), " ", withCode(request.fix ?? "")),
      request.why && h("p", request.why),
      h("ol.timeline", request.timeline.map(step)),
    ),
    h("dl", Object.entries(facts).map(([name, value]) => value && [h("dt", name), h("dd", value)])),
  );
}
