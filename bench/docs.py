"""`python -m bench.docs` writes docs/benchmarks.md and its plots from the runs in bench/results/."""

from __future__ import annotations

from pathlib import Path

from bench import backends, graphs, models, plots, report, sweep
from bench.cases import CASES, Case
from bench.results import Results

ROOT = Path(__file__).parent.parent
STUDIES = {study.NAME: study.section for study in (backends, graphs, models, sweep)} | {"cpu": report.cpu_section}
"""Runs with these names have sections of their own."""


def _second(case: Case) -> str:
    return f"{case.species} species" + f", degree {case.degree}" * bool(case.degree) if case.species else case.in2


def _cases() -> str:
    header = ["Case", "x", "y", "Output, or irreps kept", "Rows", "Radial width"]
    body = [[c.id, c.in1, _second(c), c.out, f"{c.batch:,}", str(c.radial or "")] for c in CASES]
    return "## Cases\n\n" + report.grid(header, body) + "\n"


def write(runs: Path, docs: Path) -> None:
    folder = docs / "benchmarks"
    loaded = [Results.load(path) for path in sorted(runs.glob("*.json"), key=lambda p: (p.stem in STUDIES, p))]
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("*.png"):
        stale.unlink()
    sections = []
    for results in loaded:
        if results.path.stem in STUDIES:
            sections.append(STUDIES[results.path.stem](results, folder, f"{folder.name}/"))
            continue
        files = plots.draw(results, folder, prefix=f"{results.path.stem}-")
        sections.append(report.markdown(results, {name: f"{folder.name}/{file.name}" for name, file in files.items()}))
    page = (ROOT / "bench" / "page.md").read_text(encoding="utf-8")
    page = page.replace("{results}\n", "\n".join(sections) or "No run is recorded.\n")
    (docs / "benchmarks.md").write_text(f"{page}\n{_cases()}", encoding="utf-8")


if __name__ == "__main__":
    write(ROOT / "bench" / "results", ROOT / "docs")
