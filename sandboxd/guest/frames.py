"""The framing of the channel between daemon and guest. No I/O.

The channel carries many streams. The daemon opens the odd ones, one per call, and the guest the even
ones, one per proxied connection. A side may send DATA and STDERR while it has credit on that stream, so a
stalled stream blocks no other. Every other kind is sent at once.
"""

import struct
from collections.abc import Iterator

OPEN = 1  # JSON: the request
EVENT = 2  # JSON: a fact on the way, such as a process's id
END = 3  # JSON: {"value": ...} or {"error": ...}; the last frame of its stream
CANCEL = 4  # the sender has left the stream
CREDIT = 5  # a count of bytes that the receiver has consumed
DATA = 6
STDERR = 7
EOF = 8  # no more DATA from the sender

HEADER = struct.Struct("!IQB")  # length, stream, kind
COUNT = struct.Struct("!I")
CHUNK = 256 << 10
WINDOW = 1 << 20
# What a command left in its two pipes is sent when it exits, credit or not.
OVERDRAFT = 3 << 20
MAX_FRAME = 64 << 20


class FrameError(Exception):
    """The other side broke the framing."""


def frame(stream: int, kind: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(len(payload), stream, kind) + payload


class Decoder:
    """Turns bytes, however they were split, back into frames."""

    def __init__(self) -> None:
        self._partial = bytearray()
        self._needed = 0

    def feed(self, data: bytes | memoryview) -> Iterator[tuple[int, int, bytes]]:
        view = memoryview(data)
        if self._partial:
            self._partial += view
            if len(self._partial) < self._needed:
                return
            view, self._partial = memoryview(self._partial), bytearray()
        start, self._needed = 0, HEADER.size
        while len(view) - start >= HEADER.size:
            length, stream, kind = HEADER.unpack_from(view, start)
            if length > MAX_FRAME or not OPEN <= kind <= EOF:
                raise FrameError(f"a frame of kind {kind} and {length} bytes")
            end = start + HEADER.size + length
            if end > len(view):
                self._needed += length
                break
            yield stream, kind, bytes(view[end - length : end])
            start = end
        self._partial += view[start:]
