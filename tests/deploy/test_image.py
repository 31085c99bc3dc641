"""The Dockerfile, built on a local base image by an engine with no way out, and run as documented."""

import contextlib
import json
import re
import shlex
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

from tests.conftest import open_folder
from tests.rig import eventually, need_programs
from tests.rig.certificates import issue
from tests.rig.daemon import run
from tests.rig.docker import debian_tarball, running_engine

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
CHECKOUT = Path(__file__).resolve().parents[2]
BASE, IMAGE, TOKEN = "localhost/sandboxd-test-base", "localhost/sandboxd", "a-token-for-the-image"
_BASE_RECIPE = """
FROM {}
COPY debs /debs
RUN echo 'deb [trusted=yes] file:/debs ./' > /etc/apt/sources.list
"""


def output(*command, **options):
    done = run([*map(str, command)], timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def build_base(engine, folder):
    """Debian, whose apt finds the Dockerfile's packages in a folder."""
    recipe = (CHECKOUT / "Dockerfile").read_text()
    packages = " ".join(re.search(r'PACKAGES="(.*)"(?s:.*)recommends (.*) \$', recipe).groups()).split()
    with tarfile.open(debian_tarball()) as base:
        (folder / "status").write_bytes(base.extractfile("./var/lib/dpkg/status").read())
    (folder / "debs/partial").mkdir(parents=True)
    options = [
        f"-oDir::State::status={folder}/status",
        f"-oDir::Cache={folder}",
        "-oDir::Cache::archives=debs",
    ]
    output("apt-get", *options, "install", "--yes", "--download-only", "--no-install-recommends", *packages)
    (folder / "debs/Packages").write_text(output("dpkg-scanpackages", ".", cwd=folder / "debs"))
    (folder / "Dockerfile").write_text(_BASE_RECIPE.format(engine.debian))
    engine.docker("build", "--tag", BASE, folder)


def build_image(engine, context):
    names = output("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).splitlines()
    for name in filter(lambda name: (CHECKOUT / name).is_file(), names):
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, context / name)
    python = engine.docker("run", "--rm", BASE, "python3", "--version").split()[1]
    wanted = ["--only-binary=:all:", f"--python-version={python}", "hatchling", f"{context}[kubernetes,mcp]"]
    pinned = ["--constraint", CHECKOUT / "constraints.txt"]
    output(sys.executable, "-m", "pip", "download", "--dest", context / "wheels", *pinned, *wanted)
    engine.docker("build", "--tag", IMAGE, f"--build-arg=BASE={BASE}", "--build-arg=PIP_NO_INDEX=1", context)


@pytest.fixture(scope="module")
def engine():
    """With a bridge, inside the engine's own network namespace, so that a port can be published."""
    need_programs("dpkg-scanpackages", "nsenter", "ip", "git")
    with running_engine("--bridge=") as engine, open_folder() as base, open_folder() as context:
        output(*beside(engine), "ip", "link", "set", "lo", "up")
        build_base(engine, base)
        build_image(engine, context)
        yield engine


def beside(engine):
    return ["nsenter", "--net", "--target", (engine.folder / "pid").read_text()]


class Container:
    def __init__(self, engine, flags):
        self.engine = engine
        common = ["--detach", "-e", f"SANDBOXD_TOKEN={TOKEN}", "-p", "127.0.0.1:7411:7411"]
        self.id = engine.docker("run", *common, "--health-interval=1s", *flags, IMAGE).strip()

    def state(self):
        return json.loads(self.engine.docker("inspect", self.id))[0]["State"]

    def wait_until_healthy(self):
        def healthy():
            state = self.state()
            assert state["Running"], run(self.engine.command("logs", self.id)).stderr
            return state["Health"]["Status"] == "healthy"

        eventually(healthy, 120)

    def http(self, path, body=None):
        """As a stock client would, through the published port."""
        data = ["--json", json.dumps(body)] if body else []
        curl = ["curl", "-sS", "--fail-with-body", "--noproxy", "*", "-H", f"Authorization: Bearer {TOKEN}"]
        return json.loads(output(*beside(self.engine), *curl, *data, f"http://127.0.0.1:7411{path}"))

    def shell(self, command):
        return self.http("/session", {"op": "exec", "command": command, "cwd": "/workspace", "env": {}})


@contextlib.contextmanager
def started(engine, *flags):
    container = Container(engine, flags)
    try:
        container.wait_until_healthy()
        yield container
    finally:
        engine.docker("rm", "--force", "--volumes", container.id)


def test_a_plain_run_serves_confined_sessions(engine):
    with started(engine) as node:
        assert node.http("/status")["backend"] == "landlock"
        node.http("/session", {"op": "write", "path": "/workspace/a.py", "content": "print(6 * 7)"})
        done = node.shell(
            "python3 /workspace/a.py && git init -q && git add . && git commit -qm one && id -u"
        )
        assert (done["stdout"], done["exitCode"]) == ("42\n10001\n", 0), done
        assert node.shell("rg -c print /workspace/a.py | jq .")["stdout"] == "1\n"

        peek = "cat /var/lib/sandboxd/keys /proc/1/environ; touch /home/sandboxd/x && echo written"
        unconfined = engine.docker("exec", node.id, "sh", "-c", f"{peek}; rm /home/sandboxd/x")
        assert TOKEN in unconfined and "written" in unconfined
        assert node.shell(peek)["stdout"] == ""
        assert TOKEN not in node.shell("env; cat /proc/*/environ")["stdout"]

        engine.docker("stop", node.id)
        assert node.state()["ExitCode"] == 0
        engine.docker("start", node.id)
        node.wait_until_healthy()
        assert node.shell("git log --format=%s")["stdout"] == "one\n"


def documented_flags():
    manual = (CHECKOUT / "docs/deploy.md").read_text()
    return re.findall(r"^\| `(--(?:security-opt|user) [^`]*)` \|", manual, re.MULTILINE)


@pytest.mark.parametrize("row", [0, 1])
def test_the_documented_flags_give_the_linux_backend(engine, row):
    flags = shlex.split(documented_flags()[row])
    with started(engine, *flags) as node:
        status = node.http("/status")
        assert (status["backend"], status["enforced"]["ownUid"]) == ("linux", "--user" in flags), status
        assert node.shell("hostname; echo hi > /workspace/a; cat a")["stdout"] == "sandbox\nhi\n"
        made = node.http("/sessions", {"labels": {}})
        assert made["workspace"] == "/workspace"


def test_the_health_check_works_over_tls(engine, scratch):
    cert, key, _ = issue(scratch)
    secure = ["-e", f"SANDBOXD_TLS_CERT=/tls/{cert.name}", "-e", f"SANDBOXD_TLS_KEY=/tls/{key.name}"]
    with started(engine, "-v", f"{scratch}:/tls:ro", *secure) as node:
        logs = run(engine.command("logs", node.id)).stderr
        assert "listening on https://0.0.0.0:7411" in logs
