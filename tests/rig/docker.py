"""A private, real `dockerd` with no network, and two images made on this machine.

    with running_engine() as engine:  # or the fixture `docker_engine`
        engine.docker("run", "--rm", engine.busybox, "true")

`engine.host` is the value for DOCKER_HOST. Any number of engines can run side by side.
"""

import contextlib
import fcntl
import io
import os
import shutil
import subprocess
import tarfile
import tempfile
from functools import cached_property
from pathlib import Path

import pytest

from sandboxd.removal import remove_tree
from tests.rig import eventually, need, need_programs

BUSYBOX, DEBIAN = "localhost/sandboxd-test-busybox:latest", "localhost/sandboxd-test-debian:latest"
CACHE = Path.home() / ".cache/sandboxd-tests"
_PACKAGES = "python3,python3-venv,python-is-python3,git,curl,ca-certificates,make,gcc,libc6-dev,adduser"
# An engine would otherwise share these folders with the machine's own, or use its containerd.
_APART = """
for folder in /run/docker /run/containerd /etc/docker; do
    mkdir -p $folder && mount -t tmpfs tmpfs $folder || exit
done
exec "$@"
"""


def _output(*command, **options):
    done = subprocess.run(command, capture_output=True, **options)
    assert done.returncode == 0, f"{command}: {done.stdout[-2000:]} {done.stderr[-2000:]}"
    return done.stdout.decode()


def debian_tarball():
    """The path of a Debian root file system, from the mirror that this machine's apt uses. Made once."""
    tarball = CACHE / "debian.tar"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "debian.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not tarball.exists():
            need(os.geteuid() == 0, "needs root")
            need_programs("debootstrap", "apt-get")
            sources = _output(
                "apt-get", "indextargets", "--format", "$(CODENAME) $(REPO_URI)", "Label: Debian"
            )
            need(sources, "needs a Debian mirror in apt's lists")
            suite, mirror = min(sources.splitlines(), key=len).split()
            with tempfile.TemporaryDirectory(dir=CACHE) as folder:
                root, options = f"{folder}/root", ["--variant=minbase", f"--include={_PACKAGES}"]
                _output("unshare", "--mount", "debootstrap", *options, suite, root, mirror)
                unwanted = [
                    "--exclude=*.deb",
                    "--exclude=./usr/share/doc/*",
                    "--exclude=./usr/share/locale/*",
                ]
                _output("tar", "--numeric-owner", *unwanted, "-cf", f"{folder}/tar", "-C", root, ".")
                os.rename(f"{folder}/tar", tarball)
    return tarball


def busybox_tarball():
    """The bytes of a root file system with no Python and no libc."""
    need_programs("busybox")
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w", dereference=True) as tar:
        tar.add(shutil.which("busybox"), "bin/busybox")
        for name in {*_output("busybox", "--list").split()} - {"busybox"}:
            link = tarfile.TarInfo(f"bin/{name}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(link)
    return content.getvalue()


class Engine:
    """Each image is imported when its name is first asked for."""

    def __init__(self, folder):
        self.folder, self.host = folder, f"unix://{folder}/docker.sock"
        self.env = {"DOCKER_HOST": self.host}

    def command(self, *arguments):
        return ["docker", "--host", self.host, *map(str, arguments)]

    def docker(self, *arguments, **options):
        """The output of a `docker` command, which must succeed."""
        return _output(*self.command(*arguments), **options)

    @cached_property
    def busybox(self):
        self.docker("import", "-", BUSYBOX, input=busybox_tarball())
        return BUSYBOX

    @cached_property
    def debian(self):
        self.docker("import", debian_tarball(), DEBIAN)
        return DEBIAN


@contextlib.contextmanager
def running_engine(*flags):
    """`flags` are for `dockerd`. Root alone can reach the engine, unless they name a `--group`."""
    need(os.geteuid() == 0, "needs root")
    need_programs("dockerd", "docker")
    folder = Path(tempfile.mkdtemp(prefix="sbx-docker-")).resolve()
    folder.chmod(0o711)
    engine, log = Engine(folder), folder / "log"
    command = [
        *("setpriv", "--pdeathsig=TERM", "unshare", "--net", "--mount", "sh", "-c", _APART, "sh", "dockerd"),
        *(f"--host={engine.host}", f"--data-root={folder}/data", f"--exec-root={folder}/run"),
        *(f"--pidfile={folder}/pid", "--iptables=false", "--bridge=none", "--shutdown-timeout=1"),
        f"--cgroup-parent={folder.name}",  # a relative name lies beneath the engine's own cgroup
        *flags,
    ]
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    def ready():
        assert process.poll() is None, f"dockerd did not start: {log.read_text()}"
        return "API listen on" in log.read_text()

    try:
        eventually(ready, 120)
        yield engine
    finally:
        with contextlib.suppress(AssertionError):
            engine.docker("rm", "--force", *engine.docker("ps", "--all", "--quiet").split())
        process.terminate()
        process.wait(120)
        for cgroup, _, _ in os.walk("/sys/fs/cgroup", topdown=False):
            if folder.name in Path(cgroup).parts:
                os.rmdir(cgroup)
        remove_tree(str(folder))


@pytest.fixture(scope="session")
def docker_engine():
    with running_engine() as engine:
        yield engine
