"""`python -m benchmarks [SECTION...]` runs each `bench_*.py`, whose `run(report)` adds rows to one table."""

import importlib
import sys
from pathlib import Path

from benchmarks.harness import Report

sections = sorted(file.stem.removeprefix("bench_") for file in Path(__file__).parent.glob("bench_*.py"))
report = Report()
print("| measure | ours / theirs | result | target |\n|---|---|---|---|")
for section in sys.argv[1:] or sections:
    importlib.import_module(f"benchmarks.bench_{section}").run(report)
