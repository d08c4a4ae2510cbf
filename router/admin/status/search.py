"""Lists the requests that match a search, whether they have ended or not."""

from collections.abc import Iterator, Sequence
from heapq import nsmallest
from typing import Any

from router.admin.status.archive import Archive
from router.admin.status.parts import Parts
from router.admin.status.query import Query, queries_for
from router.admin.status.stories import story_of, story_so_far
from router.admin.status.under_way import IN_ROUTER, STATES, stage_of
from router.telemetry.record import Record
from router.telemetry.series import in_parts

MOST_FOUND = 20  # of those that have ended, and as many of those that have not
_MOST_UNASKED = 5  # under way, at the top of the list when nothing is searched for
_WORDS = {
    stage: f"{state}\n{stage}\nwaiting in the router" if stage in IN_ROUTER else state
    for stage, state in STATES.items()
}
_ORDER = {stage: 0 if stage in IN_ROUTER else rank for rank, stage in enumerate(STATES)}


class Search:
    def __init__(self, parts: Parts, text: str, now: float, only_id: bool = False) -> None:
        self._parts, self._text, self._now = parts, text, now
        self._queries = list(queries_for(text))[: 1 if only_id else None]
        # By id and arrival, each with the number of the first query that it matched.
        self._found: dict[tuple[str, float], tuple[int, dict[str, Any]]] = {}
        self._more_under_way, self._more_ended = 0, False

    def among_under_way(self) -> Iterator[bytes]:
        """Keeps those that have waited longest. Yields where the loop should turn."""
        most, best = MOST_FOUND if self._text else _MOST_UNASKED, list[tuple[Any, ...]]()
        for some in in_parts(self._parts.decider.reporter.under_way.values(), samples_each=2):
            for record in some:
                stage = stage_of(record, self._parts)
                if (rank := self._rank(record, _WORDS[stage])) is not None:
                    best.append((rank, _ORDER[stage], record.started_at, id(record), record, stage))
            self._more_under_way += max(0, len(best) - most)
            best = nsmallest(most, best)
            yield b""
        for rank, *_, record, stage in best:
            job = self._parts.decider.waiting.jobs.get(id(record))
            story = story_so_far(record, self._now, stage, job)
            self._found[record.request_id, record.started_at] = rank, story

    def among_ended(self, archives: Sequence[Archive]) -> Iterator[bytes]:
        seen = set[tuple[str, float]]()
        for rank, query in enumerate(self._queries):
            for records in _searched(archives, query):
                for record in records:
                    if (key := (record.request_id, record.started_at)) in seen:
                        continue
                    if len(seen) == MOST_FOUND:
                        self._more_ended = True
                        return
                    seen.add(key)
                    self._found[key] = rank, story_of(record, self._now)
                yield b""

    def answer(self) -> dict[str, Any]:
        stories = [story for _, story in sorted(self._found.values(), key=lambda found: found[0])]
        return {
            "requests": stories,
            "more_under_way": self._more_under_way,
            "more_ended": self._more_ended,
        }

    def _rank(self, record: Record, state: str) -> int | None:
        return next((n for n, q in enumerate(self._queries) if q.matches(record, state)), None)


def _searched(archives: Sequence[Archive], query: Query) -> Iterator[list[Record]]:
    for archive in archives:
        yield from archive.search(query)
