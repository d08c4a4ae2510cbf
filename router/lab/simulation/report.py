"""Prints what `warmroute simulate` has found."""

from typing import Any

from router.lab.display import number, percent, print_prose, print_table

Answer = dict[str, Any]

_FIRST_TOKENS = [f"First token p{p}, ms" for p in (50, 90, 99)]
_SEARCHES = {"capacity": "Capacity, per s", "replicas_needed": "Replicas needed"}


def print_agents(answers: list[Answer]) -> None:
    first = answers[0]
    print_table(
        [
            *("", "Turns a second", "Token reuse", *_FIRST_TOKENS, "Longest hold, s"),
            *(*(f"Task p{p}, s" for p in (50, 90, 99)), "Refused"),
        ],
        [
            [
                name_of(answer),
                number(answer["turns_per_s"], 2),
                percent(answer["token_reuse"]),
                *map(number, answer["first_token_ms"].values()),
                number(answer["longest_hold_s"]),
                *map(number, answer["task_s"].values()),
                answer["refused"],
            ]
            for answer in answers
        ],
        f"Simulated: {first['agents']:,} agents for {first['seconds']:g} s, "
        f"on {first['replicas']} replicas",
    )
    if "batch_s" in first:
        rows = [[name_of(answer), number(answer["batch_s"], 1)] for answer in answers]
        print_table(["", "Time to finish the batch, s"], rows)


def print_rates(answers: list[Answer]) -> None:
    first = answers[0]
    searches = {name: heading for name, heading in _SEARCHES.items() if name in first}
    rows = [row for answer in answers for row in (answer, answer.get("split")) if row]
    has_tier = any(row["offloaded_token_reuse"] for row in rows)
    model = f" for {first['model']}" if first["model"] else ""
    print_table(
        [
            *("", "Replicas", "Token reuse", *["From the CPU"] * has_tier, "Request reuse"),
            *(*_FIRST_TOKENS, "Per token p90, ms", "In SLO", "Refused"),
        ],
        [
            [
                name_of(row),
                _fleet(row["prefill_replicas"], row["decode_replicas"]),
                percent(row["token_reuse"]),
                *[percent(row["offloaded_token_reuse"])] * has_tier,
                percent(row["request_reuse"]),
                *map(number, row["first_token_ms"].values()),
                number(row["per_token_ms"]["p90"], 1),
                percent(row["slo_met"]),
                row["refused"],
            ]
            for row in rows
        ],
        f"Simulated: {first['requests']:,} requests{model} at {first['rate']:g} a second",
    )
    if searches:
        print_table(
            ["", *searches.values()],
            [[name_of(row), *(_found(row, name) for name in searches)] for row in rows],
        )


def print_notes(notes: list[str]) -> None:
    for note in notes:
        print_prose(note, "- ")


def name_of(answer: Answer) -> str:
    name = " ".join(f"{k}={v}" for k, v in answer["variant"].items()) or str(answer["policy"])
    return f"{name}, split" if "beats_unsplit" in answer else name


def _fleet(prefillers: int, decoders: int) -> str:
    return f"{prefillers} prefill + {decoders} decode" if prefillers else str(decoders)


def _found(answer: Answer, name: str) -> str:
    if answer[name] is None:
        return "not found"
    low, high = answer[f"{name}_range"]
    if name == "capacity":
        return f"{low:,.4g} to {high:,.4g}" if low != high else f"{low:,.4g}"
    fleet = _fleet(answer["prefill_needed"], answer["decode_needed"])
    return f"{fleet} (one seed needed only {low})" if low != high else fleet
