"""A sandbox's change to a guarded path is never taken for the host's, by a parallel run or a later one."""

import signal
import subprocess

import pytest

from tests.rig import eventually
from tests.rig.daemon import run
from tests.sessions.test_host_workspaces import REPOSITORY, contents

pytestmark = pytest.mark.backends("linux-user", "landlock-user", "landlock-root-abi2")
GUARDED = [".git/config", ".git/hooks/pre-commit", ".git/commondir"]
PLANT = f"for f in {' '.join(GUARDED)}; do echo '# planted' >> $f; done; touch planted"


def wait_for(name):
    return f"until [ -e {name} ]; do sleep 0.02; done"


@pytest.fixture
def workspace(scratch, host):
    host(f"{REPOSITORY.format('w')}; mkdir home")
    return scratch / "w"


@pytest.fixture
def sandbox(flavour, scratch, workspace):
    """Starts an embedded `sandbox exec`."""
    started = []

    def sandbox(text):
        command, env = flavour.command("sandbox", "exec", text), flavour.env(scratch / "home")
        started.append(subprocess.Popen(command, env=env, cwd=workspace, stdin=subprocess.DEVNULL))
        return started[-1]

    yield sandbox
    for process in started:
        process.kill()
        process.wait()


def test_a_run_that_starts_during_the_change_does_not_put_it_back(sandbox, workspace):
    before = contents(workspace, GUARDED)
    first = sandbox(f"{PLANT}; {wait_for('second')}")
    eventually((workspace / "planted").exists)
    second = sandbox(f"touch second; {wait_for('done')}")
    assert first.wait(60) == 0
    (workspace / "done").touch()
    assert second.wait(60) == 0
    assert contents(workspace, GUARDED) == before


def test_the_next_run_undoes_what_a_killed_one_left(sandbox, flavour, scratch, workspace):
    before = contents(workspace, GUARDED)
    killed = sandbox(f"{PLANT}; sleep 300")
    eventually((workspace / "planted").exists)
    killed.kill()
    killed.wait()
    assert contents(workspace, GUARDED) != before
    later = run(flavour.command("sandbox", "exec", "true"), env=flavour.env(scratch / "home"), cwd=workspace)
    assert "killed during a command" in later.stderr and contents(workspace, GUARDED) == before
    assert [path.read_text() for path in workspace.glob(".git/commondir.*")] == ["# planted\n"]
    assert not list((scratch / "home").glob(".cache/sandboxd/pledges*/*"))


@pytest.mark.backends("landlock-user")
def test_a_spoilt_pledge_stops_the_next_run_and_says_what_to_do(sandbox, flavour, scratch, workspace):
    killed = sandbox("touch started; sleep 300")
    eventually((workspace / "started").exists)
    killed.kill()
    killed.wait()
    (pledge,) = (scratch / "home").glob(".cache/sandboxd/pledges*/*")
    pledge.write_bytes(pledge.read_bytes()[:100])
    later = run(flavour.command("sandbox", "exec", "true"), env=flavour.env(scratch / "home"), cwd=workspace)
    assert later.returncode and f"remove {pledge}" in later.stderr and "Traceback" not in later.stderr
    pledge.unlink()
    assert sandbox("true").wait(60) == 0


def test_a_new_folder_at_the_same_path_is_not_given_the_old_ones_files(sandbox, workspace, host):
    killed = sandbox("touch began; sleep 300")
    eventually((workspace / "began").exists)
    killed.kill()
    killed.wait()
    host(f"mv w old; {REPOSITORY.format('w')}; git -C w config user.name anew")
    before = contents(workspace, GUARDED)
    assert sandbox("true").wait(60) == 0 and contents(workspace, GUARDED) == before


def test_a_killed_daemon_undoes_a_commands_changes_at_its_next_start_and_not_the_hosts(
    start, workspace, host
):
    before, daemon = contents(workspace, GUARDED), start("--workspace", workspace)
    events = daemon.client().session().stream(f"{PLANT}; sleep 300")
    next(events)
    eventually((workspace / "planted").exists)
    daemon.stop(signal.SIGKILL)
    events.close()
    assert "commondir is protected" in daemon.start().log and contents(workspace, GUARDED) == before

    daemon.client().session().shell("true")
    daemon.stop(signal.SIGKILL)
    host("git -C w config user.name host")
    daemon.start().client().session().shell("true")
    assert "name = host" in (workspace / ".git/config").read_text()
