"""Tables and plots, printed and written to ``benchmarks/results``."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median, quantiles
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # tables need no matplotlib
    from matplotlib.figure import Figure

RESULTS = Path(__file__).parent / "results"


def median_and_quartiles(ratios: Sequence[float], decimals: int = 2) -> str:
    low, _, high = quantiles(ratios, method="inclusive") if len(ratios) > 1 else [*ratios] * 3
    return f"{median(ratios):.{decimals}f} ({low:.{decimals}f} to {high:.{decimals}f})"


def write_table(name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    text = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    print(f"\n{name}\n\n{text}", flush=True)
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.md").write_text(text)


def write_plot(name: str, figure: "Figure") -> None:
    RESULTS.mkdir(exist_ok=True)
    figure.savefig(RESULTS / f"{name}.png", dpi=110, bbox_inches="tight")
    print(f"Plot: {RESULTS / name}.png")
