"""What the client returns."""

import binascii
from typing import Any, NamedTuple, Self

Json = dict[str, Any]


class Result(NamedTuple):
    """How a command ended. `exit_code` is None while a spawned one is running."""

    exit_code: int | None
    stdout_bytes: bytes
    stderr_bytes: bytes
    timed_out: bool
    truncated: bool
    signal: str | None
    limit: str | None
    duration_ms: int
    denials: list[Json]
    notes: list[str]
    raw: Json

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    @property
    def running(self) -> bool:
        return self.exit_code is None

    def __repr__(self) -> str:
        return f"Result(exit_code={self.exit_code}, stdout={self.stdout!r}, stderr={self.stderr!r})"

    @classmethod
    def of(cls, wire: Json, binary: bool = False) -> Self:
        decode: Any = binascii.a2b_base64 if binary else str.encode
        return cls(
            wire["exitCode"],
            decode(wire.get("stdout", "")),
            decode(wire.get("stderr", "")),
            wire.get("timedOut", False),
            wire.get("truncated", False),
            wire.get("signal"),
            wire.get("limit"),
            wire.get("durationMs", 0),
            wire.get("denials", []),
            wire.get("notes", []),
            wire,
        )


class Event(NamedTuple):
    """`start` has the `id`; `stdout` and `stderr` have `data`; `exit`, the last, has the `result`."""

    kind: str
    data: bytes = b""
    id: str = ""
    offset: int = 0  # for `attach`: where to go on from
    result: Result | None = None

    @classmethod
    def of(cls, wire: Json) -> Self:
        result = (
            Result.of({k: v for k, v in wire.items() if k != "event"}) if wire["event"] == "exit" else None
        )
        return cls(wire["event"], wire.get("data", b""), wire.get("id", ""), wire.get("offset", 0), result)


class Stat(NamedTuple):
    is_file: bool
    is_directory: bool
    is_symlink: bool
    size: int
    modified_unix_ms: int | None
    mode: int
    name: str  # only in a listing

    @classmethod
    def of(cls, wire: Json) -> Self:
        keys = ("isFile", "isDirectory", "isSymbolicLink", "size", "modifiedUnixMs")
        return cls._make([*(wire[key] for key in keys), wire.get("mode", 0), wire.get("name", "")])


class Match(NamedTuple):
    path: str
    line: int
    text: str


class Paths(list[str]):
    """`truncated` says that a bound on results or time cut the search short."""

    truncated = False

    @classmethod
    def of(cls, wire: Json) -> Self:
        found = cls(wire["paths"])
        found.truncated = wire["truncated"]
        return found


class Matches(list[Match]):
    truncated = False

    @classmethod
    def of(cls, wire: Json) -> Self:
        found = cls(Match(match["path"], match["line"], match["text"]) for match in wire["matches"])
        found.truncated = wire["truncated"]
        return found


class Token(str):
    """A token, with the `id` that revokes it."""

    id: str

    @classmethod
    def of(cls, wire: Json) -> Self:
        token = cls(wire["token"])
        token.id = wire["id"]
        return token
