"""Draws the throughput that `python -m benchmarks --json FILE` saved."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.programs import BASELINE, OURS

_INPUTS = {"plain": "Plain lines of 80 bytes", "logs": "Build and test logs"}
_STRONG, _FAINT, _TEXT = "#2563eb", "#9ca3af", "#4b5563"


def draw(saved: dict[str, Any]) -> Figure:
    results = {name: result["figures"] for name, result in saved["results"].items()}
    shown = [name for name in _INPUTS if name in results]
    figure = Figure(figsize=(8, 0.9 + 1.4 * len(shown)), layout="constrained")
    panels = figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0]
    for panel, name in zip(panels, shown, strict=True):
        _draw_rates(panel, _INPUTS[name], results[name])
    figure.suptitle("Lines delivered a second, with none lost", x=0.01, ha="left", weight="bold")
    machine, versions = saved["machine"], saved["versions"]
    notes = [
        f"{machine['cores']} cores of {machine['cpu']}, Python {versions['python']},"
        f" OpenTelemetry SDK {versions['opentelemetry-sdk']}"
    ]
    if "crash" in results:
        kept = (f"{n} {c['last line kept']} of {c['crashes']}" for n, c in results["crash"].items())
        notes.insert(0, f"A crash's last line delivered: {', '.join(kept)}")
    figure.supxlabel("\n".join(notes), x=0.01, ha="left", fontsize=9, color=_TEXT)
    return figure


def _draw_rates(panel: Axes, title: str, figures: dict[str, dict[str, float]]) -> None:
    rates = {contender: each["lines/s"] for contender, each in figures.items()}
    colours = [_STRONG if contender == OURS else _FAINT for contender in rates]
    labels = [
        f"{rate:,.0f}" + (f"  ({rate / rates[BASELINE]:.0f} times)" if contender == OURS else "")
        for contender, rate in rates.items()
    ]
    panel.bar_label(panel.barh(list(rates), list(rates.values()), color=colours), labels, padding=5)
    panel.set_title(title, loc="left", fontsize=10, color=_TEXT)
    panel.invert_yaxis()
    panel.margins(x=0.32)
    panel.set_xticks([])
    panel.tick_params(length=0)
    panel.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("out", type=Path, metavar="OUT.svg")
    arguments = parser.parse_args()
    try:
        saved = json.loads(arguments.file.read_text())
        if not _INPUTS.keys() & saved["results"]:
            parser.error(f"{arguments.file} has no figures of {' or '.join(_INPUTS)}")
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{arguments.file} holds no saved figures ({error})")
    # With fixed ids and no date, the same figures give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "benchmarks"}):
        draw(saved).savefig(arguments.out, metadata={"Date": None})


if __name__ == "__main__":
    main()
