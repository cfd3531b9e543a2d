"""A query's pipeline, and what is needed to compare its answers."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Ranking:
    """The answer is the first `limit` rows, by descending `column`."""

    column: int
    limit: int


@dataclass(frozen=True)
class Query:
    pipeline: list[dict[str, Any]]
    # The fields of its results, in the order of the SQL's columns.
    fields: tuple[str, ...]
    ranking: Ranking | None = None
