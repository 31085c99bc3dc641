"""What a daemon does with and without `--fleet-pod`, where there is no cluster."""

import subprocess
import sys

import pytest

from tests.rig.daemon import Daemon

pytestmark = pytest.mark.native


def test_a_single_node_loads_nothing_of_the_fleet_but_its_option():
    code = (
        "import sys, sandboxd.server.daemon; print(*(m for m in sys.modules if 'fleet.' in m or 'kube' in m))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        "sandboxd.server.fleet.options"
    ]


@pytest.mark.parametrize(("pod", "said"), [("no/pod", "fleet_pod"), ("sandboxd-0", "--fleet-pod")])
def test_a_replica_that_lacks_what_it_needs_says_so_and_stops(flavour, scratch, pod, said):
    done = Daemon(flavour, scratch).run("sandboxd", "serve", "--listen=127.0.0.1:0", "--fleet-pod", pod)
    assert done.returncode != 0 and said in done.stderr and "Traceback" not in done.stderr
