"""The composite action, and the examples in deploy/ci."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.rig import need_programs
from tests.rig.daemon import run

pytestmark = [pytest.mark.slow, pytest.mark.native]
ROOT = Path(__file__).parents[2]
MAKEFILE = "dependencies test:\n\t@echo $@ [$$PACKAGES_TOKEN]; ! grep -rq job-token .git\n"


def load(name):
    import yaml  # only CI installs it

    return yaml.safe_load((ROOT / name).read_text())


def passes(command, **options):
    done = run(command, **{"timeout": 600, **options})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_actionlint_accepts_the_example_and_its_use_of_the_action(tmp_path):
    need_programs("actionlint", "shellcheck")
    workflows = tmp_path / ".github/workflows"
    workflows.mkdir(parents=True)
    shutil.copy(ROOT / "action.yml", tmp_path)
    example = (ROOT / "deploy/ci/github.yml").read_text()
    (workflows / "example.yml").write_text(example)
    (workflows / "local.yml").write_text(example.replace("OWNER/sandboxd@COMMIT", "./"))
    passes(["git", "init", "-q", tmp_path])
    passes(["actionlint"], cwd=tmp_path)
    passes(["shellcheck", ROOT / "deploy/ci/install.sh"])


@pytest.mark.timeout(600)
def test_the_github_example_runs(embedded, scratch, monkeypatch):
    job = load("deploy/ci/github.yml")["jobs"]["test"]
    install, checkout, *steps = job["steps"]
    assert checkout["with"]["persist-credentials"] is False
    (embedded.folder / "Makefile").write_text(MAKEFILE)
    (embedded.folder / "venv.py").write_text("raise SystemExit('the checkout ran unconfined')")
    for name, value in {
        **{f"GITHUB_{name}": scratch / name for name in ("PATH", "OUTPUT")},
        "GITHUB_ACTION_PATH": ROOT,
        "RUNNER_TEMP": scratch,
        "HOME": embedded.env["HOME"],
        "INPUT_PYTHON": sys.executable,
        "INPUT_PROFILE": install["with"]["profile"],
        "INPUT_APPARMOR": "false",
    }.items():
        monkeypatch.setenv(name, str(value))
    passes(["bash", "-c", load("action.yml")["runs"]["steps"][0]["run"]], cwd=embedded.folder)
    assert (scratch / "OUTPUT").read_text().startswith("backend=")
    env = {"PATH": (scratch / "PATH").read_text().strip() + ":/usr/bin:/bin", "PACKAGES_TOKEN": "secret"}
    for step, line in zip(steps, ["dependencies [secret]\n", "test []\n"], strict=True):
        (scratch / "step").write_text(step["run"])
        shell = shlex.split(step.get("shell", job["defaults"]["run"]["shell"]).format(scratch / "step"))
        assert line in embedded.ok(*shell[1:], env=env)


@pytest.mark.timeout(600)
def test_the_gitlab_example_runs_and_keeps_no_token(embedded, scratch, monkeypatch):
    job, origin = load("deploy/ci/gitlab.yml")["test"], scratch / "job-token"
    origin.mkdir()
    (origin / "Makefile").write_text(MAKEFILE)
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@example.com commit -qm a"
    for name, value in {
        "CI_COMMIT_SHA": passes(["sh", "-c", f"{commit} && git rev-parse HEAD"], cwd=origin).strip(),
        "CI_REPOSITORY_URL": origin.as_uri(),
        "SANDBOXD_SOURCE": ROOT,
        "PACKAGES_TOKEN": "secret",
        "TMPDIR": scratch,
    }.items():
        monkeypatch.setenv(name, str(value))
    script = "\n".join(job["before_script"] + job["script"])
    assert passes(["bash", "-ec", script], cwd=embedded.folder) == "dependencies [secret]\ntest []\n"
