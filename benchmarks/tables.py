"""Results as Markdown tables, which read as well on a terminal as in the docs."""

from collections.abc import Iterable, Mapping, Sequence

from benchmarks.plan import Figures, Row


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def targets(rows: Iterable[Row]) -> str:
    return _table(
        ["Measure", "Against", "Result", "Target", "Met"],
        *(
            [
                row.measure,
                row.against,
                f"{number(row.value)} {row.unit}",
                f"{row.comparison} {number(row.target)}",
                "yes" if row.met else "NO",
            ]
            for row in rows
        ),
    )


def details(title: str, figures: Mapping[str, Figures]) -> str:
    columns = list(dict.fromkeys(key for each in figures.values() for key in each))
    return _table(
        [title, *columns],
        *(
            [name, *(number(each[key]) if key in each else "" for key in columns)]
            for name, each in figures.items()
        ),
    )


def _table(head: Sequence[str], *body: Sequence[str]) -> str:
    widths = [max(map(len, column)) for column in zip(head, *body, strict=True)]
    lines = (head, ["-" * width for width in widths], *body)
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
