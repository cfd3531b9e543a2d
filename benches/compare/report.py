"""The figures as tables and a bar chart."""

from figures import CPU_RATE, RATE, SIZE
from goals import MEASURES, Medians, Ratio
from queries import PIPELINES

BAR_WIDTH = 50
EIGHTHS = " ▏▎▍▌▋▊▉"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"


def heading(measure: str) -> str:
    return f"{measure} ms" if measure in PIPELINES else measure


def table(rows: list[list[str]], alignments: str) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    specs = [f"{alignment}{width}" for alignment, width in zip(alignments, widths)]
    return "\n".join("  ".join(map(format, row, specs)).rstrip() for row in rows)


def figures(medians: Medians) -> str:
    measured = {measure for values in medians.values() for measure in values}
    measures = [each for each in (RATE, CPU_RATE, SIZE, *PIPELINES) if each in measured]
    rows = [["", *map(heading, measures)]]
    for name, values in medians.items():
        rows.append([name, *(number(values[each]) if each in values else "" for each in measures)])
    return table(rows, "<" + ">" * len(measures))


def against_goals(ratios: list[Ratio]) -> str:
    rows = [["Sonde's", "against", "is", "", "goal", ""]]
    for each in ratios:
        sense, bound = ("as large", "at most") if each.measure == SIZE else ("as fast", "at least")
        goal = "" if each.goal is None else f"{bound} {each.goal:g}x"
        verdict = {None: "", True: "met", False: "MISSED"}[each.met]
        rows.append([each.measure, each.peer, f"{number(each.ratio)}x", sense, goal, verdict])
    return table(rows, "<<><<<")


def bar(share: float) -> str:
    eighths = max(1, round(8 * BAR_WIDTH * share))
    return ("█" * (eighths // 8) + EIGHTHS[eighths % 8]).rstrip()


def chart(medians: Medians) -> str:
    width, parts = max(map(len, medians)), []
    for measure in MEASURES:
        values = {name: each[measure] for name, each in medians.items() if measure in each}
        lines = [f"{heading(measure)} ({'more' if measure == RATE else 'less'} is better)"]
        for name, value in values.items():
            lines.append(
                f"  {name:{width}} {number(value):>10} {bar(value / max(values.values()))}"
            )
        if values:
            parts.append("\n".join(lines))
    return "\n\n".join(parts)
