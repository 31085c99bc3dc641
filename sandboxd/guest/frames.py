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
    """Turns bytes, however they were split, back into frames.

    DATA and STDERR are passed on in the pieces that they arrive in, which saves copying them twice more.
    """

    def __init__(self) -> None:
        self._partial = bytearray()
        self._header: tuple[int, int] | None = None
        self._missing = HEADER.size

    def feed(self, data: bytes | memoryview) -> Iterator[tuple[int, int, bytes]]:
        at = 0
        while at < len(data) or not self._missing:
            piece = bytes(data[at : at + self._missing])
            at += len(piece)
            self._missing -= len(piece)
            if self._header and self._header[1] in (DATA, STDERR):
                if piece:
                    yield *self._header, piece
            elif self._missing:
                self._partial += piece
            else:
                if self._partial:
                    piece, self._partial = bytes(self._partial + piece), bytearray()
                if self._header is None:
                    self._begin(piece)
                    continue
                yield *self._header, piece
            if not self._missing:
                self._header, self._missing = None, HEADER.size

    def _begin(self, header: bytes) -> None:
        self._missing, stream, kind = HEADER.unpack(header)
        if self._missing > MAX_FRAME or not OPEN <= kind <= EOF:
            raise FrameError(f"a frame of kind {kind} and {self._missing} bytes")
        self._header = stream, kind
