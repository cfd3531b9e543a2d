"""Checks that every system gave the same answers."""

import math

from figures import Failure, Figures, Row
from queries import LIMIT

# The column that a query's results descend by.
RANKED_BY = {"global": 1, "building": 1, "anomalies": 2}


def check(lines: list[Figures]) -> str:
    """Raises a Failure unless all agree with the first, and says what was compared."""
    answering = [line for line in lines if line.answers]
    names = list(dict.fromkeys(line.name for line in answering))
    if len(names) < 2:
        return "No answers were compared: that takes two systems that run the queries."
    first, *others = answering
    if not first.answers["global"]:
        raise Failure("no reading is in the hour that the queries ask for")
    for other in others:
        for query, rows in other.answers.items():
            if problem := difference(query, rows, first.answers[query]):
                raise Failure(f"{other.name} and {first.name} disagree on `{query}`: {problem}")
    counts = ", ".join(f"{query} {len(rows):,}" for query, rows in first.answers.items())
    return f"The answers agree between {', '.join(names)}. Rows compared: {counts}."


def difference(query: str, rows: list[Row], expected: list[Row]) -> str | None:
    if len(rows) != len(expected):
        return f"{len(rows)} rows against {len(expected)}"
    if (column := RANKED_BY.get(query)) is not None:
        for row, other in zip(rows, expected):
            if not is_close(row[column], other[column]):
                return f"{row} is ranked where the other has {other}"
        if len(rows) == LIMIT:
            # Which of the rows that tie for the last place are kept is open.
            last = expected[-1][column]
            above = sum(not is_close(row[column], last) for row in expected)
            rows, expected = rows[:above], expected[:above]
    for row, other in zip(sorted(rows), sorted(expected)):
        if len(row) != len(other) or not all(map(is_close, row, other)):
            return f"{row} against {other}"
    return None


def is_close(one: str | float, other: str | float) -> bool:
    """A sum of doubles depends on their order in its last digits. Counts and times are exact."""
    if isinstance(one, str) or isinstance(other, str):
        return one == other
    if isinstance(one, int) and isinstance(other, int):
        return one == other
    return math.isclose(one, other, rel_tol=1e-9, abs_tol=1e-9)
