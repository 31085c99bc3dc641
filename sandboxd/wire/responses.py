"""The shapes of the answers. They only describe: the OpenAPI document is made from them."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12


class ErrorDetail(TypedDict):
    code: str
    message: str
    errno: NotRequired[str | None]
    field: NotRequired[str]
    count: NotRequired[int]


class Error(TypedDict):
    error: ErrorDetail


class Denial(TypedDict):
    kind: Literal["network", "file"]
    message: str
    host: NotRequired[str]
    port: NotRequired[int]
    path: NotRequired[str]
    setAsideAs: NotRequired[str]


class ProcessState(TypedDict):
    exitCode: int | None
    running: NotRequired[bool]
    signal: NotRequired[str | None]
    timedOut: NotRequired[bool]
    limit: NotRequired[Literal["timeout", "memory", "processes", "disk"] | None]
    durationMs: NotRequired[int]
    denials: NotRequired[list[Denial]]
    notes: NotRequired[list[str]]


class ExecResult(ProcessState):
    stdout: str
    stderr: str
    truncated: bool


class Process(ProcessState):
    id: str
    command: str
    background: bool
    startedUnixMs: int


class Event(TypedDict):
    """A line of a stream. `exit` also has the fields of a process's state."""

    event: Literal["start", "stdout", "stderr", "exit", "error"]
    id: NotRequired[str]
    data: NotRequired[str]
    size: NotRequired[int]
    offset: NotRequired[int]
    skipped: NotRequired[int]
    error: NotRequired[ErrorDetail]


class FileStatus(TypedDict):
    isFile: bool
    isDirectory: bool
    isSymbolicLink: bool
    size: int
    modifiedUnixMs: int | None
    mode: int


class Entry(FileStatus):
    name: str


class Match(TypedDict):
    path: str
    line: int
    text: str


class Found(TypedDict):
    paths: NotRequired[list[str]]
    matches: NotRequired[list[Match]]
    truncated: bool
    timedOut: bool


class Done(TypedDict):
    id: NotRequired[str]
    size: NotRequired[int]
    count: NotRequired[int]


class Session(TypedDict):
    id: str
    url: str
    name: str | None
    subject: str
    workspace: str
    backend: str
    policy: dict[str, Any]
    enforced: dict[str, Any]
    labels: dict[str, str]
    createdUnixMs: int
    expiresUnixMs: int | None
    guests: int
    usage: NotRequired[dict[str, int]]


class Token(TypedDict):
    id: str
    token: str
    expiresUnixMs: int


class Status(TypedDict):
    version: str
    backend: str
    enforced: dict[str, Any]
    subject: str
    tokenId: str
    admin: bool
    ceiling: dict[str, Any]


Answer = (
    ExecResult
    | ProcessState
    | FileStatus
    | Found
    | Done
    | list[Process]
    | list[Entry]
    | list[str]
    | str
    | bool
)
