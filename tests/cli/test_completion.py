"""Completion scripts, in the shells that they are for."""

import re
import shlex
import sys
from functools import cache

import pytest

from tests.conftest import NATIVE
from tests.rig import need_programs
from tests.rig.daemon import run

CASES = [
    ("sandbox sess", "session"),
    ("sandbox session n", "new"),
    ("sandbox exec --tim", "--timeout"),
    ("sandboxd serve --tls-c", "--tls-cert"),
    ("sandboxd serve --config my-", "my-config.toml"),
    ("sandboxd token rot", "rotate"),
]


@cache
def script(program, shell):
    done = run([program, "completion", shell], env=NATIVE.env("/"))
    assert done.returncode == 0, done.stderr
    return done.stdout


def in_bash(line, folder):
    words = line.split()
    call = f"""
    COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1} COMP_LINE={shlex.quote(line)}
    $(complete -p {words[0]} | sed 's/.*-F \\([^ ]*\\).*/\\1/'); echo "${{COMPREPLY[@]}}"
    """
    return run(["bash"], input=script(words[0], "bash") + call, cwd=folder).stdout.split()


def in_fish(line, folder):
    call = f"\ncomplete --do-complete {shlex.quote(line)}"
    done = run(["fish", "--no-config"], input=script(line.split()[0], "fish") + call, cwd=folder)
    return [row.partition("\t")[0] for row in done.stdout.splitlines()]


@pytest.mark.parametrize("shell", ["bash", pytest.param("fish", marks=pytest.mark.slow)])
def test_commands_flags_and_files_are_completed(shell, scratch):
    need_programs(shell)
    (scratch / "my-config.toml").touch()
    complete = {"bash": in_bash, "fish": in_fish}[shell]
    assert [complete(line, scratch) for line, _ in CASES] == [[word] for _, word in CASES]


@pytest.mark.slow
def test_zsh_completes_at_its_prompt(scratch):
    need_programs("zsh")
    (scratch / "my-config.toml").touch()
    for program in ("sandbox", "sandboxd"):
        (scratch / f"_{program}").write_text(script(program, "zsh"))
    # Each line is completed and then run, by a function that notes it.
    (scratch / ".zshrc").write_text(
        f"fpath=({scratch} $fpath); autoload -U compinit; compinit -u -D\n"
        "sandbox sandboxd () { print -r -- $@[-1] >> typed }\n"
    )
    keys = "".join(f"{line}\t\n" for line, _ in CASES) + "exit\n"
    terminal = [sys.executable, "-c", "import pty; pty.spawn(['zsh', '-d'])"]
    screen = run(terminal, input=keys, cwd=scratch, env=NATIVE.env(scratch) | {"TERM": "xterm"})
    # Where free text could stand too, zsh lists a flag and does not type it.
    offered = (scratch / "typed").read_text().split() + re.findall(r"(--\w+) +-- ", screen.stdout)
    assert [word for _, word in CASES if word not in offered] == []
