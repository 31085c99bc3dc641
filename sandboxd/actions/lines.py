"""Telling an action's `::step` and `::fail` lines from the rest of its output. No I/O."""

import re
from collections.abc import Iterator

MAX_LINE = 64 << 10
_DIRECTIVE = rb"^::(step|fail) ([^\n]*)\n"


class Lines:
    """Sorts one stream into (kind, bytes): `output`, `step`, `fail`, and `exit` with the script's exit code.

    The exit code follows `marker`, which need not start a line: the script may have left one unfinished.
    """

    def __init__(self, marker: str) -> None:
        self._exit = re.compile(re.escape(marker.encode()) + rb" (\d{1,3})\n")
        self._directive = re.compile(_DIRECTIVE, re.MULTILINE)
        self._held, self._in_long_line = b"", False

    def feed(self, data: bytes) -> Iterator[tuple[str, bytes]]:
        self._held += data
        if end := self._exit.search(self._held):
            self._held, after = self._held[: end.start()], self._held[end.end() :]
            yield from self.finish()
            self._held = after
            yield "exit", end[1]
        whole, newline, self._held = self._held.rpartition(b"\n")
        yield from self._sort(whole + newline)
        if len(self._held) > MAX_LINE:  # its end may be the start of the marker
            yield "output", self._held[:-128]
            self._held, self._in_long_line = self._held[-128:], True

    def finish(self) -> Iterator[tuple[str, bytes]]:
        """The end of the stream ends a line too."""
        held, self._held = self._held, b""
        yield from self._sort(held + b"\n" * (held[-1:] not in b"\n"))

    def _sort(self, lines: bytes) -> Iterator[tuple[str, bytes]]:
        done = 0
        for found in self._directive.finditer(lines, int(self._in_long_line)):
            yield "output", lines[done : found.start()]
            yield found[1].decode(), found[2].strip()
            done = found.end()
        if lines:
            self._in_long_line = False
            yield "output", lines[done:]
