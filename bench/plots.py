"""Speed-up bars, time against batch size, and the roofline."""

from __future__ import annotations

import io
import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from PIL import Image

from bench.results import ORDERS, Results
from bench.table import COLUMNS, TITLES, Row, by_family, matmul_rate, rows

WIN, LOSS = "#0072b2", "#d55e00"
COLOURS = dict(
    zip(
        COLUMNS,
        [WIN, "#56b4e9", "#777777", "#b5b5b5", "#007a52", "#6cc24a", "#e69f00", "#cc79a7", "#8c564b", "#333333"],
        strict=True,
    )
)
PANELS_A_PICTURE = 12


def draw(results: Results, folder: Path, prefix: str = "") -> dict[str, Path]:
    """Writes each plot that there is data for, and returns the files by name."""
    listed = rows(results)
    figures = {f"speed-up-{family}": _speed_ups(family, members) for family, members in by_family(listed).items()}
    figures |= {f"batch-{number}": figure for number, figure in enumerate(_sweeps(listed), 1)}
    figures["roofline"] = _roofline(results, listed)
    files = {name: folder / f"{prefix}{name}.png" for name, figure in figures.items() if figure.axes}
    for name, file in files.items():
        save(figures[name], file)
    return files


def save(figure: Figure, file: Path) -> None:
    buffer = io.BytesIO()
    figure.savefig(buffer, dpi=90)
    palette = Image.open(buffer).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE)  # a third of the bytes
    palette.save(file, optimize=True)


def _speed_ups(family: str, listed: list[Row]) -> Figure:
    figure = Figure((11, 1.2 + 0.27 * len(listed)), layout="constrained")
    measures = [measure for measure in ORDERS if any(row.speed_up(measure) for row in listed)]
    if not measures:
        return figure
    ratios = [ratio for row in listed for measure in measures if (ratio := row.speed_up(measure))]
    low, high = min(0.5, min(ratios) / 1.2), max(2, *ratios)
    panels = figure.subplots(1, len(measures), sharex=True, sharey=True, squeeze=False)[0]
    for axes, measure in zip(panels, measures, strict=True):
        for place, row in enumerate(listed):
            ratio, peer = row.speed_up(measure), row.fastest_peer(measure)
            text = "no comparison"
            if ratio and peer:
                axes.barh(place, ratio - 1, left=1, height=0.7, color=WIN if ratio >= 1 else LOSS)
                text = f"{ratio:.2f}x {peer['column']}" + " †" * row.provisional(measure)
            anchor = (max(ratio or 1, 1), place)
            axes.annotate(text, anchor, (3, 0), textcoords="offset points", va="center", size=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.set(title=TITLES[measure], xlim=(low, high * (high / low) ** 0.75), ylim=(len(listed) - 0.4, -0.6))
        axes.xaxis.set_major_locator(LogLocator(2, numticks=7))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}x"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_yticks(range(len(listed)), [row.label for row in listed], size=9)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{family}: stp's slower layout against the fastest peer (left of 1x, stp loses)")
    return figure


def _sweeps(listed: list[Row]) -> Iterator[Figure]:
    grouped = defaultdict(list)
    for row in listed:
        if row.floor(ORDERS[0]):
            grouped[row.case, row.dtype].append(row)
    panels = [(sizes, measure) for sizes in grouped.values() if len(sizes) > 1 for measure in ORDERS[:2]]
    for page in itertools.batched(panels, PANELS_A_PICTURE):
        across = min(4, len(page))
        down = -(-len(page) // across)
        figure = Figure((11, 0.6 + 2.8 * down), layout="constrained")
        for place, (sizes, measure) in enumerate(page, 1):
            _sweep(figure.add_subplot(down, across, place), sizes, measure)
        _legend(figure)
        yield figure


def _sweep(axes: Any, sizes: list[Row], measure: str) -> None:
    for column, colour in COLOURS.items():
        records = [record for row in sizes if (record := row.best(column, measure)) and "ms" in record]
        if records:
            axes.plot(*np.array([(r["batch"], r["ms"]) for r in records]).T, "o-", ms=3, color=colour, label=column)
    floors = [(row.batch, floor) for row in sizes if (floor := row.floor(measure))]
    if floors:
        axes.plot(*np.array(floors).T, ":", color="black", label="floor")
    axes.set(xscale="log", yscale="log", xlabel="rows", ylabel="ms")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_title(f"{sizes[0].case}\n{TITLES[measure].lower()}, {sizes[0].dtype}", size=9)


def _roofline(results: Results, listed: list[Row]) -> Figure:
    figure = Figure((11, 4.6), layout="constrained")
    machine, intensities = results.machine, np.geomspace(0.05, 5000, 200)
    full_size = [row for members in by_family(listed).values() for row in members]
    for axes, measure in zip(figure.subplots(1, 2, sharex=True, sharey=True), ORDERS[:2], strict=True):
        for dtype in sorted({row.dtype for row in full_size} or {"float32"}):
            roof = np.minimum(intensities * machine["copy_rate"], matmul_rate(machine, dtype)) / 1e12
            axes.plot(intensities, roof, "-" if dtype == "float32" else "--", color="black", label=f"{dtype} roof")
        for column, colour in COLOURS.items():
            records = [record for row in full_size if (record := row.best(column, measure)) and "ms" in record]
            points = [(r["least_flops"] / r["least_bytes"], r["least_flops"] / r["ms"] / 1e9) for r in records]
            if points:
                on_top = 3 if column.startswith("stp") else 2
                axes.scatter(*np.array(points).T, s=14, color=colour, label=column, zorder=on_top)
        axes.set(xscale="log", yscale="log", title=TITLES[measure])
        axes.set(xlabel="least FLOPs / least bytes", ylabel="least FLOPs / time, TFLOP/s")
    figure.suptitle(f"Roofline of {machine['name']}: a point for each case")
    _legend(figure)
    return figure


def _legend(figure: Figure) -> None:
    handles: dict[str, Any] = {}
    for axes in figure.axes:
        found, labels = axes.get_legend_handles_labels()
        handles.update(zip(labels, found, strict=True))
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=5, frameon=False)


def choices(cells: list[Any], target: float) -> Figure:
    """For each layer and order of `bench.backends`, a map of `auto`'s time over the best."""
    families, measures = sorted({cell.family for cell in cells}, reverse=True), ORDERS[:2]
    muls, batches = sorted({cell.mul for cell in cells}), sorted({cell.batch for cell in cells})
    figure = Figure((11, 0.8 + len(families) * (0.9 + 0.42 * len(batches))), layout="constrained")
    panels = figure.subplots(len(families), len(measures), squeeze=False)
    for axes, (family, measure) in zip(panels.flat, itertools.product(families, measures), strict=True):
        for cell in cells:
            if (cell.family, cell.measure) == (family, measure):
                x, y, missed = muls.index(cell.mul), batches.index(cell.batch), cell.ratio > target
                shade = min(0.85, 0.3 + 0.4 * np.log2(cell.ratio)) if missed else 0.15
                axes.bar(x, 0.94, 0.94, y - 0.47, color=LOSS if missed else WIN, alpha=shade)
                axes.text(x, y, f"{cell.ratio:.2f}" + f"\n{cell.best}" * missed, ha="center", va="center", size=8)
        axes.set(title=f"{family}, {TITLES[measure].lower()}", xlabel="multiplicity", ylabel="rows")
        axes.set(xlim=(-0.5, len(muls) - 0.5), ylim=(-0.5, len(batches) - 0.5))
        axes.set_xticks(range(len(muls)), [f"{mul:,}" for mul in muls])
        axes.set_yticks(range(len(batches)), [f"{batch:,}" for batch in batches])
    figure.suptitle(f"auto's time over the best back end's, which is named past {target:g} (blank: not timed)")
    return figure
