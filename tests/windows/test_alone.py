"""What Windows does with no daemon. These need no fixture, so they also run there, with --noconftest."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

PRETEND = [sys.executable, str(Path(__file__).with_name("pretend.py"))]
SANDBOX, SANDBOXD = (
    f"from sandboxd.cli.{name} import main; sys.exit(main())" for name in ("sandbox", "sandboxd")
)


def on_windows(code, *arguments, env=None, input="", cwd=None):
    command, env = [*PRETEND, code, *map(str, arguments)], os.environ | (env or {})
    return subprocess.run(command, env=env, input=input, cwd=cwd, capture_output=True, text=True, timeout=120)


def test_the_clients_and_every_command_import():
    code = """
import sandboxd
from sandboxd.cli.sandbox import PROGRAM
[getattr(sandboxd, name) for name in sandboxd.__all__ if name != "local"]
PROGRAM.parser(PROGRAM.commands)
"""
    done = on_windows(code)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("code", "arguments", "exit_code"),
    [
        (SANDBOXD, ["serve"], 1),
        (SANDBOXD, ["doctor"], 1),
        (SANDBOX, ["exec", "true"], 125),
        ("import sandboxd; sandboxd.connect()", [], 1),
        ("import sandboxd; sandboxd.local()", [], 1),
    ],
    ids=["serve", "doctor", "sandbox", "connect", "local"],
)
def test_whatever_would_confine_points_to_wsl2_or_the_image(code, arguments, exit_code):
    done = on_windows(code, *arguments)
    assert done.returncode == exit_code and "in WSL2 or from the container image" in done.stderr, done.stderr


def test_a_daemon_that_is_out_of_reach_is_one_clear_line():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for url in (f"http://127.0.0.1:{closed.getsockname()[1]}", "unix:missing.sock"):
            done = on_windows(SANDBOX, "exec", "true", env={"SANDBOX_URL": url, "SANDBOX_TOKEN": "t" * 16})
            assert done.returncode == 125 and len(done.stderr.splitlines()) == 1, done.stderr
