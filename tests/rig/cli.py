"""`sandbox` as a user runs it, in a project's folder: embedded, or aimed at a daemon. And a real terminal."""

import contextlib
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.rig import eventually, need_programs
from tests.rig.daemon import descendants, run


class Cli:
    """`folder` is the current one. With `embedded` it is the workspace too."""

    def __init__(self, flavour, folder, env, cleanup):
        self.flavour, self.folder, self.env, self._cleanup = flavour, folder, env, cleanup
        self.embedded = "SANDBOX_URL" not in env

    def __call__(self, *argv, env=None, **options):
        return run(self._command(argv), env=self._env(env), **{"cwd": self.folder, **options})

    def ok(self, *argv, **options):
        done = self(*argv, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, *argv, env=None, prefix=(), **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [*prefix, *self._command(argv)]
        process = subprocess.Popen(command, env=self._env(env), cwd=self.folder, **pipes | options)
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process

    def terminal(self):
        return self._cleanup.enter_context(contextlib.closing(Terminal(self)))

    def _command(self, argv):
        return self.flavour.command("sandbox", *argv)

    def _env(self, more):
        return {key: str(value) for key, value in (self.env | (more or {})).items() if value is not None}


class Terminal:
    """The user's own shell, in a tmux server that the test has to itself."""

    def __init__(self, cli):
        need_programs("tmux")
        self._cli, self._socket = cli, cli.folder.parent / "tmux"
        shell = shlex.join(["env", "PS1=outside> ", f"PATH={cli.env['PATH']}", "bash", "--norc", "-i"])
        self.tmux("-f", "/dev/null", "new-session", "-d", "-x", "100", "-y", "50", shell)
        self.wait_for("outside>")

    def tmux(self, *words):
        command = ["tmux", "-S", self._socket, *words]
        return run(command, env=self._cli.env, cwd=self._cli.folder, check=True).stdout

    def type(self, line):
        self.tmux("send-keys", "-l", line, ";", "send-keys", "Enter")

    def press(self, key):
        self.tmux("send-keys", key)

    @property
    def screen(self):
        return self.tmux("capture-pane", "-p", "-J")

    def wait_for(self, text):
        try:
            eventually(lambda: text in self.screen)
        except AssertionError:
            pytest.fail(f"{text!r} is not on the screen:\n{self.screen}")

    def close(self):
        self.hang_up("kill-server")

    def hang_up(self, *words):
        """Close the terminal with a tmux command, and wait for all that ran on it to end."""
        shell = int(self.tmux("display-message", "-p", "#{pane_pid}"))
        running = {shell, *descendants(shell)}  # the shell writes its history as it goes
        self.tmux(*words)
        eventually(lambda: not any(map(_is_alive, running)))


def _is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()  # a zombie has none


@contextlib.contextmanager
def _cli(flavour, scratch, env):
    for name in ("project", "home"):
        (scratch / name).mkdir()
    with contextlib.ExitStack() as cleanup:
        yield Cli(flavour, scratch / "project", flavour.env(scratch / "home") | env, cleanup)


@pytest.fixture
def embedded(flavour, scratch):
    with _cli(flavour, scratch, {}) as cli:
        yield cli


@pytest.fixture
def remote(flavour, scratch, daemon, session):
    with _cli(flavour, scratch, {"SANDBOX_URL": session.url, "SANDBOX_TOKEN": daemon.token}) as cli:
        yield cli


@pytest.fixture(params=["remote", pytest.param("embedded", marks=pytest.mark.slow)])
def sandbox(request, flavour):
    """Both ways. An embedded run takes several times as long to start, so CI does those."""
    return request.getfixturevalue(request.param)


def assert_fails(done, code, *parts):
    """With this exit code, and one line that holds each part."""
    assert done.returncode == code, done.stderr
    assert len(done.stderr.splitlines()) == 1 and all(part in done.stderr for part in parts), done.stderr
