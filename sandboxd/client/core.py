"""Every call of the client, as a request and a way to read its answer. Times are in seconds."""

import binascii
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Self, TypedDict, TypeVar, Unpack

from sandboxd.client.method import Call, T, method
from sandboxd.client.results import Json, Matches, Paths, Result, Stat, Token
from sandboxd.client.transport import CHUNK, Request, as_bytes

Policy = Mapping[str, Any]
SessionT = TypeVar("SessionT")
ProcessT = TypeVar("ProcessT")


class Options(TypedDict, total=False):
    """For any command. A `timeout` of `math.inf` is as long as the policy allows."""

    cwd: str | None
    env: Mapping[str, str] | None
    timeout: float | None
    stdin: str | bytes | None


def _nothing(answer: object) -> None:
    return None


def _same(answer: Any) -> Any:
    return answer


def _ms(seconds: float | None) -> int | None:
    return None if seconds is None else math.ceil(seconds * 1000)


def _given(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def _data(name: str, data: str | bytes | None) -> Json:
    """How bytes travel is the transport's affair. Long text is quicker as bytes too."""
    if data is None or (isinstance(data, str) and len(data) <= CHUNK):
        return {name: data}
    return {f"{name}Base64": as_bytes(data)}


def _command(command: str | Sequence[str], options: Options) -> Json:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    timeout, env = options.get("timeout"), options.get("env")
    return {
        **({"command": command} if isinstance(command, str) else {"argv": list(command)}),
        "cwd": options.get("cwd"),
        "env": dict(env) if env else None,
        "timeoutMs": "max" if timeout == math.inf else _ms(timeout),
        **_data("stdin", options.get("stdin")),
    }


class ClientCore(Generic[SessionT]):
    default_session = "default"

    def _session(self, ref: str, info: Json | None = None, owned: bool = False) -> SessionT:
        raise NotImplementedError

    def session(self, name: str | None = None) -> SessionT:
        """A handle on a session, by default the one that the URL or SANDBOX_SESSION names. Sends nothing."""
        return self._session(name or self.default_session)

    @method
    def status(self) -> Call[Json]:
        """The daemon's version and backend, what it enforces, and this token's ceiling."""
        return Call(Request("GET", route="/status"), _same)

    @method
    def create(
        self,
        name: str | None = None,
        *,
        policy: Policy | Sequence[Policy] | None = None,
        ttl: float | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Call[SessionT]:
        """A new session, or the one that has this name. Leaving its `with` block destroys it."""
        spec = _given({"policy": policy, "ttlMs": _ms(ttl), "labels": labels and dict(labels)})
        request = Request("PUT", name, body=spec) if name else Request("POST", route="/sessions", body=spec)
        return Call(request, lambda info: self._session(info["id"], info, owned=True))

    @method
    def attach(self, ref: str) -> Call[SessionT]:
        """An existing session, by id or name."""
        return Call(Request("GET", ref), lambda info: self._session(info["id"], info))

    @method
    def sessions(self, labels: Mapping[str, str] | None = None) -> Call[list[Json]]:
        query = {"label": [f"{key}={value}" for key, value in labels.items()]} if labels else None
        return Call(Request("GET", route="/sessions", query=query), _same)

    @method
    def token(self, policy: Policy | None = None, *, ttl: float | None = None) -> Call[Token]:
        """A child of this client's token, no wider and no longer-lived."""
        return Call(
            Request("POST", route="/tokens", body=_given({"policy": policy, "ttlMs": _ms(ttl)})), Token.of
        )

    @method
    def revoke(self, token: Token | str) -> Call[None]:
        """Revoke a token, or the one with this id, and all its descendants."""
        return Call(Request("DELETE", route=f"/tokens/{getattr(token, 'id', token)}"), _nothing)

    @method
    def request(self, verb: str, route: str, body: Json | None = None) -> Call[Any]:
        """Any other JSON route of the daemon."""
        return Call(Request(verb, route=route, body=body), _same)


class SessionCore(Generic[ProcessT]):
    id: str
    url: str | None
    _narrowings: list[Policy]

    def process(self, id: str) -> ProcessT:
        """A handle on a process, by the id that `spawn`, `ps` or a `start` event gave."""
        raise NotImplementedError

    def narrow(self, policy: Policy) -> Self:
        """The same session, with every call through the new handle held to this policy too."""
        narrower = object.__new__(type(self))
        vars(narrower).update(vars(self), _narrowings=[*self._narrowings, policy], on_exit=None)
        return narrower

    def operation(self, op: str, **fields: Any) -> Request:
        return Request("POST", self.id, body=_given({"op": op, **fields, "policy": self._narrowings or None}))

    def transfer(self, verb: str, route: str, path: str, mode: int | None = None) -> Request:
        query = {
            "path": path,
            "policy": self._narrowings or None,
            "mode": None if mode is None else f"{mode:o}",
        }
        return Request(verb, self.id, route, query=_given(query))

    def _call(self, op: str, decode: Callable[[Any], T], **fields: Any) -> Call[T]:
        return Call(self.operation(op, **fields), decode)

    def _run(self, command: str | Sequence[str], binary: bool, options: Options) -> Call[Result]:
        encoding = "base64" if binary else None
        return self._call(
            "exec", lambda wire: Result.of(wire, binary), encoding=encoding, **_command(command, options)
        )

    def _stream(
        self, command: str | Sequence[str], stdin_open: bool, buffer: bool, options: Options
    ) -> Request:
        flags = {"stream": True, "encoding": "raw", "stdinOpen": stdin_open, "buffer": buffer}
        return self.operation("exec", **flags, **_command(command, options))

    @method
    def shell(self, command: str, *, binary: bool = False, **options: Unpack[Options]) -> Call[Result]:
        """Run shell text. With `binary`, the result's bytes are exactly the command's."""
        return self._run(command, binary, options)

    @method
    def exec(self, argv: Sequence[str], *, binary: bool = False, **options: Unpack[Options]) -> Call[Result]:
        """Run a program with these words, and no shell."""
        return self._run(argv, binary, options)

    @method
    def spawn(
        self, command: str | Sequence[str], *, pty: tuple[int, int] | None = None, **options: Unpack[Options]
    ) -> Call[ProcessT]:
        """Start shell text or a list of words in the background, on a terminal of (rows, cols) if asked."""
        size = pty and {"rows": pty[0], "cols": pty[1]}
        return self._call(
            "spawn", lambda wire: self.process(wire["id"]), pty=size, **_command(command, options)
        )

    @method
    def ps(self) -> Call[list[Json]]:
        return self._call("ps", _same)

    @method
    def read(self, path: str, *, offset: int | None = None, max_bytes: int | None = None) -> Call[str]:
        return self._call("read", _same, path=path, offset=offset, maxBytes=max_bytes)

    @method
    def read_range(self, path: str, offset: int, max_bytes: int) -> Call[bytes]:
        return self._call(
            "read", binascii.a2b_base64, path=path, offset=offset, maxBytes=max_bytes, encoding="base64"
        )

    @method
    def write(
        self, path: str, content: str | bytes, *, mode: int | None = None, append: bool = False
    ) -> Call[None]:
        """Write a file whole, making its parents."""
        if append or len(content) <= CHUNK:
            return self._call(
                "write", _nothing, path=path, mode=mode, append=append or None, **_data("content", content)
            )
        data = as_bytes(content)
        return Call(self.transfer("PUT", "/file", path, mode)._replace(upload=lambda: data), _nothing)

    @method
    def edit(self, path: str, old: str, new: str, *, replace_all: bool = False) -> Call[int]:
        """Replace the one exact match of `old`, or all. Returns how many were replaced."""
        fields = {"oldText": old, "newText": new, "replaceAll": replace_all}
        return self._call("edit", lambda wire: int(wire["count"]), path=path, **fields)

    @method
    def stat(self, path: str, *, follow: bool = False) -> Call[Stat]:
        return self._call("stat", Stat.of, path=path, follow=follow or None)

    @method
    def exists(self, path: str) -> Call[bool]:
        return self._call("exists", bool, path=path)

    @method
    def readdir(self, path: str = ".") -> Call[list[str]]:
        return self._call("readdir", _same, path=path)

    @method
    def entries(self, path: str = ".") -> Call[list[Stat]]:
        """`readdir`, with each entry described."""
        return self._call("readdir", lambda wire: [Stat.of(entry) for entry in wire], path=path, detail=True)

    @method
    def mkdir(self, path: str) -> Call[None]:
        return self._call("mkdir", _nothing, path=path)

    @method
    def rm(self, path: str, *, recursive: bool = False, force: bool = False) -> Call[None]:
        return self._call("rm", _nothing, path=path, recursive=recursive, force=force or None)

    @method
    def move(self, path: str, to: str, *, overwrite: bool = False) -> Call[None]:
        return self._call("move", _nothing, path=path, to=to, overwrite=overwrite)

    @method
    def glob(self, pattern: str, path: str = ".", *, max_results: int | None = None) -> Call[Paths]:
        return self._call("glob", Paths.of, pattern=pattern, path=path, maxResults=max_results)

    @method
    def grep(
        self,
        pattern: str,
        path: str = ".",
        *,
        glob: str | None = None,
        ignore_case: bool = False,
        literal: bool = False,
        max_results: int | None = None,
        timeout: float | None = None,
    ) -> Call[Matches]:
        fields = {
            "ignoreCase": ignore_case,
            "literal": literal,
            "maxResults": max_results,
            "timeoutMs": _ms(timeout),
        }
        return self._call("grep", Matches.of, pattern=pattern, path=path, glob=glob, **fields)

    @method
    def call(self, body: Json, *, idempotency_key: str | None = None) -> Call[Any]:
        """Any operation, as the protocol has it. With a key, a lost call is retried safely."""
        policies = [*self._narrowings, *filter(None, [body.get("policy")])]
        return Call(
            Request("POST", self.id, body=body | _given({"policy": policies or None}), key=idempotency_key),
            _same,
        )

    @method
    def info(self) -> Call[Json]:
        """The session's id, workspace, policy as this handle has it, enforcement and use of resources."""
        return Call(Request("GET", self.id, query=_given({"policy": self._narrowings or None})), _same)

    @method
    def update(
        self,
        *,
        policy: Policy | None = None,
        ttl: float | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Call[Json]:
        """Narrow the session for everyone and for good, renew its TTL, or replace its labels."""
        spec = {"policy": policy, "ttlMs": _ms(ttl), "labels": None if labels is None else dict(labels)}
        return Call(Request("PATCH", self.id, body=_given(spec)), _same)

    @method
    def destroy(self) -> Call[None]:
        return Call(Request("DELETE", self.id), _nothing)

    @method
    def token(self, policy: Policy | None = None, *, ttl: float | None = None) -> Call[Token]:
        """A token for this session alone, no wider than this handle."""
        policies = [*self._narrowings, *filter(None, [policy])]
        spec = {"session": self.id, "policy": policies or None, "ttlMs": _ms(ttl)}
        return Call(Request("POST", route="/tokens", body=_given(spec)), Token.of)


class ProcessCore:
    def __init__(self, session: SessionCore[Any], transport: Any, id: str) -> None:
        self._session, self.transport, self.id = session, transport, id

    def _attach(self, offset: int, follow: bool) -> Request:
        return self._session.operation("attach", id=self.id, offset=offset, follow=follow, encoding="raw")

    @method
    def input(self, data: str | bytes = b"", *, eof: bool = False) -> Call[None]:
        """Write to standard input, and return once the process has taken it."""
        return Call(self._session.operation("input", id=self.id, eof=eof, **_data("data", data)), _nothing)

    @method
    def resize(self, rows: int, cols: int) -> Call[None]:
        return Call(self._session.operation("resize", id=self.id, rows=rows, cols=cols), _nothing)

    @method
    def signal(self, name: str = "SIGTERM") -> Call[None]:
        """Signal the process's group. SIGKILL ends its whole tree."""
        return Call(self._session.operation("signal", id=self.id, signal=name), _nothing)

    @method
    def wait(self, timeout: float | None = None) -> Call[Result]:
        """After the timeout, the result says that the process is still `running`."""
        return Call(self._session.operation("wait", id=self.id, timeoutMs=_ms(timeout)), Result.of)
