"""`sandbox action`, embedded and on a node."""

import hashlib
import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from sandboxd.actions.action import Action
from sandboxd.actions.definition import SCRIPTS
from tests.rig import need_programs
from tests.rig.cli import assert_fails
from tests.rig.daemon import processes_named, unique_sleep

pytestmark = pytest.mark.native
slow = pytest.mark.slow
PARAMS = [{"name": "n", "type": "int"}, {"name": "word", "type": "enum", "values": ["a 'b; $(id)"]}]
# Each prints its arguments, writes a result, gives a reason and exits 3.
PROGRAMS = {
    "sh": """printf '::step %s\\n' "$@"; echo '{"summary": "done"}' > "$ACTION_RESULT"
echo '::fail why' >&2; exit 3""",
    "python": """import os, sys
for word in sys.argv[1:]: print("::step", word)
with open(os.environ["ACTION_RESULT"], "w") as file: file.write('{"summary": "done"}')
print("::fail why", file=sys.stderr); sys.exit(3)""",
    "node": """for (const word of process.argv.slice(2)) console.log("::step " + word)
require("fs").writeFileSync(process.env.ACTION_RESULT, '{"summary": "done"}')
console.error("::fail why"); process.exitCode = 3""",
    "go": """package main
import "os"
func main() {
    for _, word := range os.Args[1:] { os.Stdout.WriteString("::step " + word + "\\n") }
    os.WriteFile(os.Getenv("ACTION_RESULT"), []byte(`{"summary": "done"}`), 0o600)
    println("::fail why"); os.Exit(3)
}""",
}
PROGRAMS["bash"] = "[[ $BASH ]] || exit 9\n" + PROGRAMS["sh"]


def define(cli, script=None, lang="sh", where="check", **fields):
    folder = cli.folder / where
    folder.mkdir(exist_ok=True)
    if script is not None:
        (folder / SCRIPTS[lang]).write_text(script)
        fields["script"] = {"lang": lang}
    (folder / "action.json").write_text(json.dumps({"name": "check", "title": "Check", **fields}))
    return folder


def pinned(folder):
    action = Action(str(folder))
    return "action", "run", folder, "--pin", action.digest(action.script)


def report(cli, folder, *flags, **options):
    done = cli(*pinned(folder), "--json", *flags, **options)
    assert done.stdout, done.stderr
    return json.loads(done.stdout) | {"code": done.returncode, "log": done.stderr}


@pytest.mark.parametrize(
    "lang", ["bash", *(pytest.param(n, marks=slow) for n in ("sh", "python", "node", "go"))]
)
def test_each_language_gets_its_arguments_and_reports_back(sandbox, lang):
    need_programs({"python": "python3"}.get(lang, lang))
    folder = define(sandbox, PROGRAMS[lang], lang, params=PARAMS)
    ran = report(sandbox, folder, "-p", "word= a 'b; $(id) ", "-p", "n=-5")
    assert (ran["steps"], ran["failure"]) == (["-5", "a 'b; $(id)"], "why"), ran["log"]
    assert (ran["code"], ran["exitCode"], ran["ok"], ran["result"]["summary"]) == (3, 3, False, "done")


def test_run_takes_only_what_was_enabled(remote):
    folder = define(remote, "echo ran # \x1b[2K\n")
    assert_fails(remote("action", "run", "check"), 125, "not enabled")
    assert_fails(remote("action", "enable", "check"), 125, "--yes")
    shown = remote.ok("action", "enable", "check", "--yes")
    assert '"title": "Check"' in shown and "echo ran # \\x1b[2K" in shown
    assert hashlib.sha256((folder / "run.sh").read_bytes()).hexdigest() in shown
    assert remote.ok("action", "run", folder) == "ran\n"
    define(remote, "echo other")
    assert_fails(remote("action", "run", "check"), 125, "has changed")


@slow
def test_a_digest_pins_both_files(remote):
    folder = define(remote, "echo ran")
    sums = [
        hashlib.sha256((folder / name).read_bytes()).hexdigest() + "\n" for name in ("action.json", "run.sh")
    ]
    digest = hashlib.sha256("".join(sums).encode()).hexdigest()
    assert_fails(remote("action", "enable", "check", "--pin", "0" * 64), 125, "has changed")
    assert_fails(remote("action", "run", "check", "--pin", ""), 125, "not a digest")
    remote.ok("action", "enable", "check", "--pin", digest)
    assert remote.ok("action", "run", "check") == "ran\n"
    define(remote, "echo ran", env=["SECRET"])
    assert_fails(remote("action", "run", "check", "--pin", digest), 125, "has changed")


@slow
@pytest.mark.parametrize(("answer", "code"), [("y", 0), ("", 1)])
def test_enable_asks_on_a_terminal(remote, answer, code):
    define(remote, "true", env=["SECRET"])
    terminal = remote.terminal()
    terminal.type("sandbox action enable check; echo code $?")
    terminal.wait_for("Enable check, and let it read SECRET? [y/N]")
    terminal.type(answer + " ")
    terminal.wait_for(f"code {code}")
    assert remote("action", "run", "check").returncode == 125 * code


@slow
def test_pins_lie_where_no_sandbox_or_checkout_can_write(embedded, scratch):
    define(embedded, "true")
    embedded.ok("action", "enable", "check", "--yes")
    [pin] = (scratch / "home/.cache/sandboxd/pins").iterdir()
    (scratch / "wide.toml").write_text(f"filesystem.write = ['{scratch}/home/.cache']")
    before = pin.read_text()
    embedded("exec", "--profile", scratch / "wide.toml", f"echo changed > {pin}")
    assert pin.read_text() == before
    inside = {"XDG_CACHE_HOME": embedded.folder / ".cache"}
    assert_fails(embedded("action", "run", "check", env=inside), 125, "inside the project")


@slow
def test_the_bytes_that_run_are_a_copy_that_nothing_beside_them_changes(embedded):
    script = 'echo "echo planted" >> "$ACTION_DIR/run.sh"\n' + "# padding\n" * 2000
    folder = define(embedded, script, "bash")
    assert embedded.ok(*pinned(folder)) == ""
    assert "planted\n" in (folder / "run.sh").read_text()
    (define(embedded, "import json; print(json.dumps(1))", "python") / "json.py").write_text("exit(9)")
    assert embedded.ok(*pinned(folder)) == "1\n"


@slow
def test_on_a_node_the_sessions_other_commands_cannot_reach_the_copy(remote, session):
    running = remote.start(*pinned(define(remote, 'echo "$0"; sleep 100')))
    copy = running.stdout.readline().decode().strip()
    assert copy.endswith("run.sh") and session.exec(["cat", copy]).exit_code == 1


def test_the_environment_holds_only_what_the_contract_names(sandbox):
    define(sandbox, command={"argv": ["env"]}, env=["NAMED", "UNSET"])
    sandbox.ok("action", "enable", "check", "--yes")
    lines = sandbox.ok("action", "run", "check", env={"NAMED": "a b", "SECRET": "x"}).splitlines()
    env = dict(line.split("=", 1) for line in lines)
    own = {f"ACTION_{name}" for name in ("CONTRACT", "RUN_ID", "RESULT", "DIR")}
    assert set(env) == {"PATH", "HOME", "LANG", "USER", "TMPDIR", "NAMED", *own}
    assert (env["NAMED"], env["ACTION_CONTRACT"]) == ("a b", "1")


@slow
def test_allowed_hosts_bring_the_proxys_variables(embedded):
    folder = define(embedded, 'echo "$HTTPS_PROXY"')
    assert embedded.ok(*pinned(folder), "--allow", "example.com").startswith("http://")


@slow
def test_a_commands_program_is_pinned(sandbox):
    sandbox.ok("write", "--mode", "755", "tool", '#!/bin/sh\necho "$@"\n')
    define(sandbox, command={"argv": ["./tool", "{n}", "x{n}"]}, params=PARAMS[:1])
    assert 'echo "$@"' in sandbox.ok("action", "enable", "check", "--yes")
    assert sandbox.ok("action", "run", "check", "-p", "n=4") == "4 x{n}\n"
    sandbox.ok("write", "--append", "tool", "echo more\n")
    assert_fails(sandbox("action", "run", "check", "-p", "n=4"), 125, "has changed")


@slow
def test_a_projects_virtualenv_works_as_a_command(embedded):
    embedded.ok("exec", "--", os.path.realpath(sys.executable), "-m", "venv", "--without-pip", "venv")
    define(embedded, command={"argv": ["venv/bin/python", "-c", "import sys; print(sys.prefix)"]})
    embedded.ok("action", "enable", "check", "--yes")
    assert embedded.ok("action", "run", "check") == f"{embedded.folder}/venv\n"


@slow
def test_a_commit_is_resolved_in_the_sandbox(sandbox):
    head = sandbox.ok(
        "exec", "git init -q && git commit -qm a --allow-empty && git tag -am v v1 && git rev-parse @"
    )
    folder = define(sandbox, 'echo "$1"', params=[{"name": "at", "type": "commit"}])
    assert sandbox.ok(*pinned(folder), "-p", "at=v1") == head
    assert_fails(sandbox(*pinned(folder), "-p", "at=nowhere"), 125, "at is 'nowhere'")


def test_what_the_script_leaves_running_is_stopped(sandbox):
    seconds = unique_sleep()
    script = f"setsid sh -c 'echo > up; exec sleep {seconds}' & until [ -s up ]; do sleep 0.01; done"
    ran = report(sandbox, define(sandbox, script + "; echo '::fail ignored'"))
    assert (ran["code"], ran["ok"], ran["failure"]) == (0, True, None)
    assert processes_named(seconds) == []


@slow
def test_a_signal_reaches_the_script(sandbox):
    running = sandbox.start(
        *pinned(define(sandbox, "trap 'exit 7' TERM; echo up; while :; do sleep 0.1; done"))
    )
    running.stdout.readline()
    running.send_signal(signal.SIGTERM)
    assert running.wait(30) == 7


@slow
def test_the_ceilings_timeout_wins_over_the_actions(sandbox, scratch):
    (scratch / "brief.toml").write_text('limits.timeout = "2s"')
    ran = report(sandbox, define(sandbox, "sleep 100"), "--profile", scratch / "brief.toml")
    assert (ran["code"], ran["timedOut"]) == (124, True)


@slow
def test_an_action_runs_under_a_read_only_profile(sandbox):
    ran = report(sandbox, define(sandbox, "! touch file && " + PROGRAMS["sh"]), "--profile", "read_only")
    assert (ran["code"], ran["result"]["summary"]) == (3, "done")


@slow
@pytest.mark.backends("linux-root", "landlock-root")
def test_the_report_shows_labels_and_keeps_artifacts(sandbox):
    result = {
        "summary": "all \x1b[2Jwell",
        "numbers": {"passed": 3, "total": 4, "time": "2s"},
        "artifacts": [{"path": "@/out.txt", "label": "Log"}],
        "links": [{"url": "https://example.com/", "label": "Page"}],
    }
    script = 'cd "$ACTION_DIR"; echo kept > out.txt; sed "s|@|$PWD|" result.in > "$ACTION_RESULT"'
    folder = define(sandbox, script, numbers=[{"key": "passed", "label": "Passed", "of": "total"}])
    (folder / "result.in").write_text(json.dumps(result))
    shown = sandbox.ok(*pinned(folder))
    rows = r"all \\x1b\[2Jwell\nPassed +3 of 4\ntime +2s\nLog +(.+)\nPage +https://example.com/\n"
    assert Path(re.fullmatch(rows, shown)[1]).read_text() == "kept\n"


def test_a_broken_result_fails_the_run_by_field(sandbox):
    paths = ["good", "/etc/passwd", "link", "missing"]
    result = json.dumps({"summary": 1, "artifacts": [{"path": path} for path in paths]})
    ran = report(
        sandbox, define(sandbox, f"touch good; ln -s /etc/passwd link; echo '{result}' > $ACTION_RESULT")
    )
    fields = [problem.split(":")[0] for problem in ran["problems"]]
    assert fields == ["summary", "artifacts.1.path", "artifacts.2.path", "artifacts.3.path"]
    assert (ran["code"], ran["exitCode"], ran["result"]["artifacts"]) == (
        1,
        0,
        [{"path": "good", "label": ""}],
    )


@slow
def test_rules_see_an_actions_command(embedded, scratch):
    (scratch / "rules.toml").write_text('rules = [{decision = "deny", command = "git push"}]')
    flags = ["--profile", scratch / "rules.toml"]
    assert embedded.ok(*pinned(define(embedded, "echo ran")), *flags) == "ran\n"
    define(embedded, command={"argv": ["git", "push"]})
    embedded.ok("action", "enable", "check", "--yes", *flags)
    assert_fails(embedded("action", "run", "check", *flags), 125, "denied by the rule")
