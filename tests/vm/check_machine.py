"""That the machine tests what it is meant to. The file's name keeps it out of the suite on the host."""

import os


def test_the_daemon_gets_the_old_kernels_landlock_and_cgroup_v2(flavour, client):
    enforced = client.status()["enforced"]
    assert os.uname().release.startswith("6.1.") and enforced["landlock"] == 2
    has_cgroup = flavour.root or flavour.name.endswith("-delegated")
    assert {kind == "cgroup2" for kind in enforced["limits"].values()} == {has_cgroup}
