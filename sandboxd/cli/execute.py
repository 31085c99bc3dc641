"""`sandbox exec`, which behaves like the command itself: live output, piped input, signals, the exit code."""

import contextlib
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable

from sandboxd.cli.program import Arguments, Command, Parser, json_flag, pair, print_json, say, seconds
from sandboxd.cli.target import open_session, session_flags
from sandboxd.client.core import Options
from sandboxd.client.results import Event, Result
from sandboxd.client.sync import Process
from sandboxd.client.transport import CHUNK
from sandboxd.errors import BadRequest, SandboxError

OWN_FAILURE = 125
_FORWARDED = [name for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]


def command_flags(parser: Parser) -> None:
    parser.add_argument("--timeout", metavar="TIME", type=seconds, help="like 30s or 1h")
    parser.add_argument("--cwd", metavar="DIR", help="where to run, relative to the workspace")
    parser.add_argument(
        "-e", dest="env", metavar="K=V", type=pair, action="append", default=[], help="a variable"
    )
    session_flags(parser)


def options_of(arguments: Arguments) -> Options:
    return Options(cwd=arguments.cwd, env=dict(arguments.env), timeout=arguments.timeout)


def _define(parser: Parser) -> None:
    parser.usage = "%(prog)s [options] 'SHELL TEXT'\n       %(prog)s [options] -- PROGRAM [ARGUMENT ...]"
    parser.add_argument("text", nargs="*", help="shell text, as one argument")
    json_flag(parser)
    command_flags(parser)


def _exec(arguments: Arguments) -> int:
    if len(arguments.text) + bool(arguments.argv) != 1:
        raise BadRequest("give the command as one quoted argument, or as words after --")
    options, piped = options_of(arguments), _has_input()
    options["timeout"] = math.inf if arguments.timeout is None else arguments.timeout
    with open_session(arguments) as session:
        command = arguments.argv or arguments.text[0]
        with contextlib.closing(
            session.stream(command, stdin_open=piped, buffer=arguments.json, **options)
        ) as events:
            process = session.process(next(events).id)
            for name in _FORWARDED:
                signal.signal(
                    signal.Signals[name], lambda number, _: aside(process.signal, signal.Signals(number).name)
                )
            if piped:
                aside(forward_input, process)
            result = copy_output(events)
    if arguments.json:
        print_json(result.raw)
    else:
        for note in result.notes:
            say(note)
    return result.exit_code or 0


def copy_output(events: Iterable[Event]) -> Result:
    for event in events:
        if event.result:
            return event.result
        stream = (sys.stderr if event.kind == "stderr" else sys.stdout).buffer
        view = memoryview(event.data)
        while view:  # unbuffered, it may take only a part
            view = view[stream.write(view) or 0 :]
        stream.flush()
    raise AssertionError("a stream ends in a result or an error")


def forward_input(process: Process) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, CHUNK * 4):
            process.input(data)
    process.input(eof=True)


def aside(work: Callable[..., object], *arguments: object) -> None:
    """Do something for the command while it runs. If it has ended by then, that is no failure."""

    def run() -> None:
        with contextlib.suppress(SandboxError):
            work(*arguments)

    threading.Thread(target=run, daemon=True).start()


def _has_input() -> bool:
    if sys.stdin is None or os.name != "posix":
        return sys.stdin is not None
    if os.isatty(0):  # reading it from the background would stop this process
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(0) == os.getpgrp()
    return not os.path.samestat(os.fstat(0), os.stat(os.devnull))


COMMANDS = {"exec": Command(_exec, _define, OWN_FAILURE)}
