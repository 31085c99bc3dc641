"""The commands on files, and `push` and `pull`."""

import json
import os

import pytest

from tests.rig.cli import assert_fails

pytestmark = pytest.mark.native
slow = pytest.mark.slow


def test_write_and_read_keep_every_byte(sandbox):
    data = b"\r\n\xff\0" + os.urandom(5 << 20)
    sandbox.ok("write", "new/file", input=data, text=False)
    sandbox.ok("write", "--append", "new/file", "é")
    assert sandbox.ok("read", "new/file", text=False) == data + "é".encode()


@slow
def test_edit_replaces_one_match_or_all(sandbox):
    sandbox.ok("write", "file", "a a b")
    assert_fails(sandbox("edit", "file", "a", "c"), 1, "2 matches")
    sandbox.ok("edit", "--all", "file", "a", "c")
    assert sandbox.ok("read", "file") == "c c b"


@slow
def test_files_are_made_described_moved_and_removed(sandbox):
    sandbox.ok("mkdir", "-p", "a/b", "c")
    sandbox.ok("write", "--mode", "750", "tool", "12345")
    assert sandbox.ok("ls") == "a\nc\ntool\n"
    assert sandbox.ok("ls", "-l").splitlines()[2].split()[:2] == ["-rwxr-x---", "5"]
    assert json.loads(sandbox.ok("stat", "--json", "a"))["isDirectory"]
    sandbox.ok("mv", "tool", "a/tool")
    assert sandbox.ok("stat", "a/tool").startswith("-rwxr-x---")
    assert_fails(sandbox("rm", "a"), 1, "'a'")
    sandbox.ok("rm", "-rf", "a", "missing")
    assert json.loads(sandbox.ok("ls", "--json")) == ["c"]


@slow
def test_mv_replaces_a_file_only_by_force(sandbox):
    sandbox.ok("exec", "echo 1 > a; echo 2 > b")
    assert_fails(sandbox("mv", "a", "b"), 1, "exists")
    sandbox.ok("mv", "-f", "a", "b")
    assert sandbox.ok("read", "b") == "1\n"


@slow
def test_searches_exit_1_when_they_find_nothing(sandbox):
    sandbox.ok("exec", "mkdir src; echo 'A.b' | tee src/a.py > notes.txt")
    assert sandbox.ok("glob", "**/*.py") == "src/a.py\n"
    assert sandbox.ok("grep", "-iF", "--glob", "*.py", "a.B") == "src/a.py:1:A.b\n"
    assert [sandbox(verb, "nothing").returncode for verb in ("glob", "grep")] == [1, 1]


@pytest.mark.parametrize(("path", "reason"), [("missing", "No such file"), ("/etc/passwd", "outside")])
def test_a_failure_is_one_line(sandbox, path, reason):
    assert_fails(sandbox("read", path), 1, path, reason)


def test_a_folder_goes_in_and_comes_out_the_same(sandbox, scratch):
    source = scratch / "source"
    (source / "empty").mkdir(parents=True)
    (source / "tool").write_bytes(b"\0\xff")
    (source / "tool").chmod(0o755)
    (source / "near").symlink_to("tool")
    (source / "far").symlink_to("/etc/passwd")
    assert sandbox("push", source, "copy").stderr == ""
    assert_fails(sandbox("pull", "copy", scratch / "back"), 0, "left out", "far")
    assert sorted(os.listdir(scratch / "back")) == ["empty", "near", "tool"]
    assert (scratch / "back/near").read_bytes() == b"\0\xff" and os.access(scratch / "back/tool", os.X_OK)


@slow
def test_a_file_goes_into_a_folder_under_its_own_name(sandbox, scratch):
    (scratch / "note").write_text("hi")
    sandbox.ok("push", scratch / "note", "docs/")
    sandbox.ok("pull", "docs/note", scratch / "home")
    assert (scratch / "home/note").read_text() == "hi"
    assert_fails(sandbox("pull", "missing", scratch / "note"), 1, "missing")
    assert (scratch / "note").read_text() == "hi"


@slow
@pytest.mark.parametrize("command", ["push big", "pull big back"])
def test_a_terminal_gets_a_progress_bar(remote, session, command):
    (remote.folder / "big").write_bytes(bytes(3 << 20))
    session.upload(remote.folder / "big", "big")
    terminal = remote.terminal()
    terminal.type(f"sandbox {command}")
    terminal.wait_for("3.00M/3.00M")


@slow
def test_escape_sequences_do_nothing_on_a_terminal(remote, session):
    name = "x\x1b]2;taken\x07\x1b[2J"
    session.write(name, name)
    session.spawn(["echo", name])
    session.update(labels={"note": name})
    terminal = remote.terminal()
    verbs = ["ls", "ls -l", "glob '*'", "grep x", "ps", "session list", r"read $'\e]2;taken\a'"]
    terminal.type("; ".join(f"sandbox {verb}" for verb in verbs) + "; echo end $?")
    terminal.wait_for("end 1")
    assert terminal.screen.count(r"\x1b]2;taken\x07") == 8
    assert terminal.tmux("display-message", "-p", "#{pane_title}") != "taken\n"
