"""Checks that every system gave the same answers."""

import math

from figures import Cell, Figures, Row
from query_spec import Ranking


def errors(lines: list[Figures], rankings: dict[str, Ranking]) -> list[str]:
    """Compares each answer with the first that was given to the same query."""
    found = [f"{line.name} {error}" for line in lines for error in line.errors]
    first: dict[str, Figures] = {}
    for line in lines:
        for query, rows in line.answers.items():
            other = first.setdefault(query, line)
            if other is line:
                continue
            if problem := difference(rows, other.answers[query], rankings.get(query)):
                found.append(f"{line.name} and {other.name} disagree on `{query}`: {problem}")
    answers = [rows for line in lines for rows in line.answers.values()]
    if answers and sum(map(bool, answers)) <= len(answers) / 2:
        found.append("most answers are empty: the input lacks what the queries ask for")
    return list(dict.fromkeys(found))


def summary(lines: list[Figures]) -> str:
    """Says what was compared, given that there were no errors."""
    names = list(dict.fromkeys(line.name for line in lines if line.answers))
    if len(names) < 2:
        return "No answers were compared: that takes two systems that run the queries."
    sizes = {query: len(rows) for line in lines for query, rows in line.answers.items()}
    counts = ", ".join(f"{query} {size:,}" for query, size in sizes.items())
    return f"The answers agree between {', '.join(names)}. Rows compared: {counts}."


def difference(rows: list[Row], expected: list[Row], ranking: Ranking | None) -> str | None:
    if len(rows) != len(expected):
        return f"{len(rows)} rows against {len(expected)}"
    if ranking:
        column = ranking.column
        for row, other in zip(rows, expected):
            if not is_close(row[column], other[column]):
                return f"{row} is ranked where the other has {other}"
        if len(rows) == ranking.limit:
            # Which of the rows that tie for the last place are kept is open.
            last = expected[-1][column]
            above = sum(not is_close(row[column], last) for row in expected)
            rows, expected = rows[:above], expected[:above]
    for row, other in zip(sorted(rows, key=sort_key), sorted(expected, key=sort_key)):
        if len(row) != len(other) or not all(map(is_close, row, other)):
            return f"{row} against {other}"
    return None


def sort_key(row: Row) -> list[tuple[int, Cell]]:
    """Nulls, then numbers, then strings: a wrong answer may mix them in a column."""
    return [(0 if each is None else 2 if isinstance(each, str) else 1, each) for each in row]


def is_close(one: Cell, other: Cell) -> bool:
    """A sum of doubles depends on their order in its last digits. Counts and times are exact."""
    if one is None or other is None or isinstance(one, str) or isinstance(other, str):
        return one == other
    if isinstance(one, int) and isinstance(other, int):
        return one == other
    return math.isclose(one, other, rel_tol=1e-9, abs_tol=1e-9)
