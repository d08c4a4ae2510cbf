"""What a search matches: any word that the page shows for a request, in any case."""

import re
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from router.telemetry.record import CLIENT_GONE, Record

NAMES = attrgetter("tenant", "model", "alias", "replica", "error", "reason", "route", "path")

# In an archive's index this comes before each id, so that a search for an id skips a tenant's name.
ID_MARK = "\t"

_STATUS = re.compile(r"[1-5]\d\d")
_MOST_WORDS = 8


def words_for(status: int) -> str:
    return f"{status}\nhung up" if status == CLIENT_GONE else str(status)


def index_of(*lines: str) -> str:
    """One name on each line, so that a whole name can be told from a part of one."""
    return "\n".join(("", *lines, "")).casefold().replace("_", " ")


class Query(NamedTuple):
    """Matches a request whose index holds every one of these texts."""

    texts: tuple[str, ...]
    request_id: str = ""  # if it must also have this id

    def matches(self, record: Record, state: str = "") -> bool:
        """`state` stands in for the status of a request that has not ended."""
        if self.request_id:
            return record.request_id == self.request_id
        if not self.texts:
            return True
        index = index_of(record.request_id, state or words_for(record.status), *NAMES(record))
        return all(text in index for text in self.texts)


def queries_for(text: str) -> Iterator[Query]:
    """The best match first: the id itself, then a whole name, then parts of names."""
    if not (words := text.split()[:_MOST_WORDS]):
        yield Query(())
        return
    whole = (index_of(" ".join(words)),)
    if len(words) == 1:
        yield Query((index_of(ID_MARK + words[0]),), request_id=words[0])
    yield Query(whole)
    # Any three digits turn up in ids and ports, so a status matches only whole.
    parts = tuple(index_of(w) if _STATUS.fullmatch(w) else index_of(w).strip("\n") for w in words)
    if parts != whole:
        yield Query(parts)
