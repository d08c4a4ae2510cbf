// Requests that wait, run or have ended, each with its timeline and its reason.

import { bar } from "./charts.js";
import { draw, h, searchLink, withCode } from "./dom.js";
import { NONE, count, duration, milliseconds, percent, span } from "./format.js";

const CLIENT_GONE = 499;
const REASON_TONES = { warm: "warm", overload: "warn", overdue: "warn" };
const STATE_TONES = { queued: "warn", held: "warn", waiting: "note", arriving: "note", running: "note" };
const WAITS = { no_replica: "no replica", saturated: "saturated", no_room: "no room" };
const HEADINGS = ["Arrived", "Id", "Status", "Tenant", "Replica", "Reason", "Cached", "First token", "Total"];

/** Tab goes from the search box straight to the first result, past these. */
const chip = (text, content) => searchLink(text, content, -1);

export function drawDecisions({ reasons, aliases, failures, lately, under_way }) {
  const total = reasons.reduce((sum, [, number]) => sum + number, 0);
  const sides = Map.groupBy(aliases, ([alias]) => alias);
  const split = ([alias, models]) => {
    const all = models.reduce((sum, side) => sum + side[2], 0);
    return h("span", h("b", alias), " → ", models.map(([, model, number]) => `${model} ${percent(number / all)}`).join(", "));
  };
  const failure = ([status, code, number]) =>
    h("span", chip(`${status} ${code}`.trim(), h("span.tag.bad", `${status} ${code || "from a replica"}`)), ` ${count(number)}`);
  const states = Object.keys(STATE_TONES).filter((state) => under_way[state]);
  const current = (state) =>
    h("span", chip(state, h(`span.tag.${STATE_TONES[state]}`, state)), ` ${count(under_way[state].requests)}, for up to ${duration(under_way[state].longest_s)}`);
  draw(
    "decisions",
    h("p", h("span.faint", "Under way now"), states.length ? states.map(current) : "None"),
    total > 0 && h("p", h("span.faint", "Placed in the last minute"), reasons.map(([reason, number]) => h("span", chip(reason.replace("_", " "), tag(reason)), ` ${percent(number / total)}`))),
    failures.length > 0 && h("p", h("span.faint", `Failed in the last ${span(Math.min(600, lately.seconds))}`), failures.slice(0, 8).map(failure)),
    sides.size > 0 && h("p", h("span.faint", "Aliases"), [...sides].map(split)),
  );
}

const tag = (reason) => h(`span.tag.${REASON_TONES[reason] ?? "plain"}`, reason.replace("_", " "));

/** The row whose key is `opened` is shown open. */
export function drawRequests({ requests, reach_s, more_under_way, more_ended }, isSearch, opened) {
  const reach = `this router's last ${span(reach_s)}`;
  const nothing = isSearch ? `No request under way or in ${reach} matches. It may be older, or have gone through another router.` : `No request in ${reach}.`;
  const leftOut = [more_under_way > 0 && `${count(more_under_way)} more under way`, more_ended && "older requests"].filter(Boolean);
  const order = `${isSearch ? "Exact matches come first, then" : "First come"} the longest waits, then the newest to end.`;
  const notes = [
    leftOut.length > 0 && h("b", `The list is cut: it leaves out ${leftOut.join(", and ")}. `),
    `${order} No row moves while you point at the list or have one open. A search covers ${reach}.`,
  ];
  draw(
    "requests",
    requests.length > 0 && h("div.request-row.headings", { "data-key": "headings", "aria-hidden": true }, HEADINGS.map((name) => h("span", name))),
    requests.map((request) => row(request, request.key === opened)),
    h("p.empty", { "data-key": "reach" }, requests.length ? notes : nothing),
  );
}

function row(request, isOpen) {
  const { status, state, prompt_tokens: prompt, cached } = request;
  const tone = state ? STATE_TONES[state] : status === CLIENT_GONE ? "note" : status < 400 ? "good" : "bad";
  const began = new Date(request.arrivedAt).toLocaleTimeString("en-GB");
  const reason = WAITS[request.waits_for] ?? request.reason;
  return h(
    "details.request",
    { "data-key": request.key, open: isOpen ? "" : null },
    h(
      "summary.request-row",
      h("span.faint", began),
      h("code", request.id),
      h("span", h(`span.pill.${tone}`, state ?? (status === CLIENT_GONE ? "hung up" : String(status)))),
      h("span", request.tenant ?? NONE),
      h("span", request.replica ?? NONE),
      h("span", request.error ? h("span.bad", request.error) : reason ? tag(reason) : NONE, request.attempts && h("small", ` ×${request.attempts}`)),
      h("span", percent(prompt && cached != null ? cached / prompt : null)),
      h("span", milliseconds(request.first_token_ms)),
      h("span", milliseconds(request.total_ms)),
    ),
    story(request, began),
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
    Cached: request.replica && request.prompt_tokens && `${tokens(request.cached) ?? (request.state ? "not known yet" : "not reported")}; ${count(request.predicted_cached)} predicted`,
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
