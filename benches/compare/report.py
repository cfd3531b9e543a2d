"""The figures as tables and a bar chart."""

from collections.abc import Callable

from figures import COSTS, CPU_RATE, RATES, is_query
from goals import MEAN, WORST, Medians, Ratio

BAR_WIDTH = 50
EIGHTHS = " ▏▎▍▌▋▊▉"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.{2 if value >= 0.1 else 3}f}"


def heading(measure: str) -> str:
    return f"{measure} ms" if is_query(measure) else measure


def table(rows: list[list[str]], alignments: str) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    specs = [f"{alignment}{width}" for alignment, width in zip(alignments, widths)]
    return "\n".join("  ".join(map(format, row, specs)).rstrip() for row in rows)


def measures(lines: Medians) -> list[str]:
    """Rates and costs, then the queries, then what sums them up."""
    found = dict.fromkeys(measure for values in lines.values() for measure in values)
    return sorted(found, key=lambda it: (it in (MEAN, WORST), is_query(it), it in COSTS))


def grid(corner: str, lines: Medians, label: Callable[[str], str], unit: str = "") -> str:
    """Of the lines and the measures, whichever are more go down the page."""
    columns = measures(lines)
    rows = [[corner, *map(label, columns)]]
    for name, values in lines.items():
        rows.append([name, *(number(values[it]) + unit if it in values else "" for it in columns)])
    if len(columns) > len(lines):
        rows = [list(column) for column in zip(*rows)]
    return table(rows, "<" + ">" * (len(rows[0]) - 1))


def figures(medians: Medians) -> str:
    return grid("", medians, heading)


def against_peers(ratios: list[Ratio]) -> str:
    subjects: dict[str, Medians] = {}
    for each in ratios:
        subjects.setdefault(each.subject, {}).setdefault(each.peer, {})[each.measure] = each.ratio

    def label(measure: str) -> str:
        return f"{measure} (as much)" if measure in COSTS else measure

    return "\n\n".join(grid(f"{name}, as fast", it, label, "x") for name, it in subjects.items())


def against_goals(ratios: list[Ratio]) -> str:
    rows = [["", "", "against", "is", "", "goal", ""]]
    for each in ratios:
        if each.goal is None:
            continue
        sense, bound = ("as much", "at most") if each.measure in COSTS else ("as fast", "at least")
        verdict = [f"{bound} {each.goal:g}x", "met" if each.met else "MISSED"]
        rows.append(
            [each.subject, each.measure, each.peer, f"{number(each.ratio)}x", sense, *verdict]
        )
    return table(rows, "<<<><<<") if len(rows) > 1 else ""


def bar(share: float) -> str:
    eighths = max(1, round(8 * BAR_WIDTH * share))
    return ("█" * (eighths // 8) + EIGHTHS[eighths % 8]).rstrip()


def chart(medians: Medians) -> str:
    width, parts = max(map(len, medians)), []
    for measure in measures(medians):
        values = {name: each[measure] for name, each in medians.items() if measure in each}
        if measure == CPU_RATE or not any(values.values()):
            continue
        lines = [f"{heading(measure)} ({'more' if measure in RATES else 'less'} is better)"]
        for name, value in values.items():
            lines.append(
                f"  {name:{width}} {number(value):>10} {bar(value / max(values.values()))}"
            )
        parts.append("\n".join(lines))
    return "\n\n".join(parts)
