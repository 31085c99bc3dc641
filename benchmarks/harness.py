"""Timing things against each other, and reporting the ratios."""

import contextlib
import random
import statistics
import time

from tests.conftest import NATIVE, open_folder
from tests.rig.daemon import Daemon

# The same shell on every side.
ECHO = ["/bin/sh", "-c", "echo hi"]


def interleave(subjects, rounds=30, batch=10):
    """The median seconds of each callable. They take turns, in batches, in a shuffled order."""
    times, order = {name: [] for name in subjects}, random.Random(0)
    for subject in subjects.values():
        subject()
    for _ in range(rounds):
        for name in order.sample(list(subjects), len(subjects)):
            for _ in range(batch):
                started = time.perf_counter()
                subjects[name]()
                times[name].append(time.perf_counter() - started)
    return {name: statistics.median(values) for name, values in times.items()}


@contextlib.contextmanager
def daemon(*flags, flavour=NATIVE, **options):
    with open_folder() as folder, Daemon(flavour, folder, *flags, **options) as running:
        yield running


class Report:
    def __init__(self):
        self.rows = []

    def figure(self, measure, value, unit, at_most=None, at_least=None, detail=""):
        met = (at_most is None or value <= at_most) and (at_least is None or value >= at_least)
        target = (
            f"≤ {at_most:g}" if at_most is not None else f"≥ {at_least:g}" if at_least is not None else ""
        )
        self.rows.append(
            {"measure": measure, "value": value, "unit": unit, "target": target, "met": met, "detail": detail}
        )
        verdict = "" if not target else f"{target} {'met' if met else 'MISSED'}"
        print(
            f"| {measure} | {detail} | {value:.{0 if value >= 100 else 2}f} {unit} | {verdict} |", flush=True
        )

    def times(self, measure, ours, theirs, at_most=None):
        """Two durations, in seconds."""
        self.figure(
            measure, ours / theirs, "x", at_most, detail=f"{ours * 1000:.2f} / {theirs * 1000:.2f} ms"
        )

    def rates(self, measure, ours, theirs, unit, at_least=None):
        self.figure(
            measure, ours / theirs, "x", at_least=at_least, detail=f"{ours:.0f} / {theirs:.0f} {unit}"
        )
