"""What only this machine can show. The file's name keeps it out of the suite on the host."""

import os

import pytest

from tests.rig.apparmor import parse
from tests.rig.daemon import run


def test_the_daemon_gets_the_old_kernels_landlock_and_cgroup_v2(flavour, client):
    enforced = client.status()["enforced"]
    assert os.uname().release.startswith("6.1.") and enforced["landlock"] == 2
    has_cgroup = flavour.root or flavour.name.endswith("-delegated")
    assert {kind == "cgroup2" for kind in enforced["limits"].values()} == {has_cgroup}


@pytest.mark.backends("linux-user")
def test_the_apparmor_profile_reaches_the_guest_and_no_other_python_program(flavour, scratch):
    """This kernel has no rule on user namespaces, but it attaches profiles as Ubuntu's does."""
    (scratch / "project").mkdir()
    env = flavour.env(flavour.own(scratch))

    def output(*argv):
        return run(flavour.command(*argv), env=env, cwd=scratch / "project").stdout

    profile, label = output("sandboxd", "doctor", "--apparmor"), "/proc/self/attr/current"
    parse(profile, "--replace")
    assert output("sandbox", "exec", f"cat {label}") == "sandboxd (unconfined)\n"
    assert output("python3", "-c", f"print(open('{label}').read(), end='')") == "unconfined\n"
    parse(profile, "--remove")
