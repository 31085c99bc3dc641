"""`sandbox exec` behaves like the command itself."""

import json
import os
import signal
import socket
import sys

import pytest

from tests.rig import eventually
from tests.rig.cli import assert_fails
from tests.rig.daemon import processes_named, run, unique_sleep

pytestmark = pytest.mark.native
slow = pytest.mark.slow


def test_bytes_pass_unchanged_both_ways_and_beyond_the_output_limit(sandbox):
    data = b"\xef\xbb\xbf\r\n\0\xff" + os.urandom(11 << 20)
    done = sandbox("exec", r"cat; printf '\377\r\n' >&2", input=data, text=False)
    assert (done.returncode, done.stdout == data, done.stderr) == (0, True, b"\xff\r\n")


def test_output_is_live_and_input_need_never_close(sandbox):
    running = sandbox.start("exec", 'echo ask; read -r line; echo "got $line"')
    assert running.stdout.readline() == b"ask\n"
    os.write(running.stdin.fileno(), b"answer\n")
    assert (running.wait(30), running.stdout.read(), running.stderr.read()) == (0, b"got answer\n", b"")


def test_words_variables_and_the_folder_arrive_as_given(sandbox):
    flags = ["--cwd", "/usr", "-e", "A=b=c", "-e", "MINE", "--"]
    words = ["sh", "-c", 'echo "$PWD|$A|$MINE|$OTHER|$1|$2"', "sh", "$x  *", "--json"]
    assert sandbox.ok("exec", *flags, *words, env={"MINE": "m", "OTHER": "o"}) == "/usr|b=c|m||$x  *|--json\n"


@pytest.mark.parametrize(
    ("command", "code"),
    [(["exit 42"], 42), (["kill -9 $$"], 137), (["--", "nowhere"], 127), (["--", "/etc"], 126)],
)
def test_the_exit_code_is_the_commands(sandbox, command, code):
    assert sandbox("exec", *command).returncode == code


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ([], "give the command"),
        (["echo", "hi"], "one quoted argument"),
        (["--timeout", "soon", "true"], "not a time"),
        (["--timeout", "3h", "true"], "limits.timeout"),
        (["--cwd", "nowhere", "true"], "nowhere"),
        (["--profile", "onlin", "true"], "did you mean 'online'"),
    ],
)
def test_its_own_failures_are_125_and_one_line(sandbox, words, reason):
    assert_fails(sandbox("exec", *words), 125, reason)


@pytest.mark.parametrize("name", ["INT", *(pytest.param(n, marks=slow) for n in ("TERM", "HUP", "QUIT"))])
def test_a_signal_reaches_the_command(sandbox, name):
    running = sandbox.start(
        "exec", f"trap 'echo caught; exit 7' {name}; echo up; while :; do sleep 0.05; done"
    )
    running.stdout.readline()
    running.send_signal(signal.Signals[f"SIG{name}"])
    assert (running.wait(30), running.stdout.read()) == (7, b"caught\n")


@slow
def test_nohup_is_honoured(remote):
    running = remote.start("exec", "echo up; read -r line; sleep 0.5", prefix=["nohup"])
    running.stdout.readline()
    running.send_signal(signal.SIGHUP)
    os.write(running.stdin.fileno(), b"\n")
    assert running.wait(30) == 0


@slow
def test_on_a_terminal_ctrl_c_interrupts_and_a_background_job_runs(sandbox):
    terminal = sandbox.terminal()
    terminal.type("sandbox exec 'echo up $((1))st; sleep 100'")
    terminal.wait_for("up 1st")
    terminal.press("C-c")
    terminal.wait_for("^C")
    eventually(lambda: terminal.screen.count("outside>") == 2)
    terminal.type("echo code $?; sandbox exec 'exit 5' & wait $!; echo code $?")
    terminal.wait_for("code 130")
    terminal.wait_for("code 5")


def test_killing_it_kills_the_command(sandbox):
    seconds = unique_sleep()
    running = sandbox.start("exec", f"sleep {seconds}")
    eventually(lambda: processes_named(seconds))
    running.kill()
    eventually(lambda: not processes_named(seconds))


def test_a_closed_stdout_ends_it_quietly(sandbox):
    running = sandbox.start("exec", "yes")
    running.stdout.readline()
    running.stdout.close()
    assert (running.wait(30), running.stderr.read()) == (141, b"")


def test_json_is_the_result_object(sandbox):
    done = sandbox("exec", "--json", "cat; echo err >&2; exit 3", input="out")
    result = json.loads(done.stdout)
    assert (result["stdout"], result["stderr"], result["exitCode"]) == ("out", "err\n", 3)
    assert (done.returncode, done.stderr) == (3, "")


def test_a_timeout_is_124_and_says_so(sandbox):
    assert_fails(sandbox("exec", "--timeout", "100ms", "sleep 100"), 124, "timed out after 100ms")


@slow
def test_a_daemon_that_dies_mid_stream_is_never_success(remote, start):
    daemon = start()
    running = remote.start(
        "exec", "echo up; sleep 100", env={"SANDBOX_URL": daemon.url, "SANDBOX_TOKEN": daemon.token}
    )
    running.stdout.readline()
    daemon.stop(signal.SIGKILL)
    assert running.wait(60) == 125 and len(running.stderr.read().splitlines()) == 1


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({"SANDBOX_TOKEN": "not-the-token-at-all"}, "token"),
        ({"SANDBOX_TOKEN": None}, "set SANDBOX_TOKEN"),
        ({"SANDBOX_URL": ""}, "set SANDBOX_URL"),
        ({"SANDBOX_URL": "", "SANDBOX_TOKEN": None}, "set SANDBOX_URL"),
        ({"SANDBOX_URL": None}, "a token but no URL"),
    ],
)
def test_a_slip_in_the_settings_runs_nothing(remote, env, reason):
    assert_fails(remote("exec", "touch ran", env=env), 125, reason)
    assert not (remote.folder / "ran").exists()


def test_an_unreachable_daemon_is_one_line(remote, scratch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for url in (f"http://127.0.0.1:{closed.getsockname()[1]}", f"unix:{scratch}/none"):
            assert_fails(remote("exec", "true", env={"SANDBOX_URL": url}), 125, "cannot reach", url)


@slow
def test_each_form_of_url_finds_its_session(remote, start):
    daemon = start()
    client = daemon.client()
    other = client.create("other")
    for session, text in ((client.session(), "default"), (other, "other")):
        session.write("which", text)
    for url, name, text in [
        *((daemon.url + path, None, "default") for path in ("", "/", "/session")),
        (daemon.url, "other", "other"),
        (other.url, None, "other"),
    ]:
        env = {"SANDBOX_URL": url, "SANDBOX_TOKEN": daemon.token, "SANDBOX_SESSION": name}
        assert remote.ok("exec", "cat which", env=env) == text


@slow
def test_a_unix_socket_and_its_sessions_urls_work(remote, start, scratch):
    url = f"unix:{scratch}/socket"
    env = {"SANDBOX_URL": url, "SANDBOX_TOKEN": start("--listen", url).token}
    remote.ok("exec", "touch in-default", env=env)
    own = env | {"SANDBOX_URL": remote.ok("session", "new", env=env).strip()}
    assert remote.ok("exec", "touch own; ls", env=own) == "own\n"


def test_a_remote_command_loads_no_heavy_library(remote):
    code = "import sys; from sandboxd.cli.sandbox import main; main(); print(*sys.modules)"
    (remote.folder / "step").write_text("true")
    done = run([sys.executable, "-c", code, "exec", "--script", "step"], env=remote.env, cwd=remote.folder)
    loaded = set(done.stdout.split())
    assert "sandboxd.cli.step" in loaded and not loaded & {"pydantic", "aiohttp", "asyncio", "tarfile"}


def test_embedded_the_current_folder_is_the_workspace(embedded):
    assert embedded.ok("exec", "echo hi > made; pwd") == f"{embedded.folder}\n"
    assert (embedded.folder / "made").read_text() == "hi\n"


@slow
def test_the_home_folder_and_the_root_get_a_throwaway_workspace(embedded, scratch):
    (scratch / "home/private").touch()
    for folder in (scratch / "home", "/"):
        done = embedded("exec", "ls -A; touch made", cwd=folder)
        assert_fails(done, 0, "throwaway")
        assert done.stdout == "" and not os.path.exists(f"{folder}/made")


@slow
def test_the_sandbox_home_lasts_for_its_folder_until_fresh(embedded, scratch):
    (scratch / "other").mkdir()
    embedded.ok("exec", "touch ~/kept")
    assert embedded.ok("exec", "--allow", "example.com", "ls ~") == "kept\n"
    assert embedded.ok("exec", "ls ~", cwd=scratch / "other") == ""
    assert embedded.ok("exec", "--fresh", "ls ~") == ""


def test_on_a_daemon_flags_only_narrow(remote):
    assert remote("exec", "--profile", "read_only", "touch file").returncode == 1
    assert_fails(remote("exec", "--allow", "example.com", "true"), 125, "network.allow")
    assert_fails(remote("exec", "--fresh", "true"), 125, "embedded")


@pytest.mark.parametrize("closed", ["<&-", ">&-", "2>&-"])
def test_a_stream_that_was_never_open_is_as_if_empty(sandbox, closed):
    prefix = ["sh", "-c", f'exec "$@" {closed}', "sh"]
    running = sandbox.start("exec", "echo out; echo err >&2; exit 3", prefix=prefix)
    assert running.wait(30) == 3 and b"Error" not in running.stderr.read()


def test_a_name_that_the_locale_cannot_spell_is_escaped(remote, session):
    session.write("é", "")
    assert remote.ok("ls", env={"PYTHONIOENCODING": "ascii"}) == "\\xe9\n"
