"""The flavours of the `linux` backend. Each `backend_*.py` adds its own to the shared suite."""

import subprocess
from functools import cache

from tests.rig import need
from tests.rig.flavour import Flavour


@cache
def _has_namespaces(flavour):
    probe = flavour.command(
        "unshare", "--mount", "--pid", "--fork", *([] if flavour.root else ["-Ur"]), "true"
    )
    return subprocess.run(probe, env=flavour.env("/"), capture_output=True).returncode == 0


class Linux(Flavour):
    def require(self, request):
        super().require(request)
        need(_has_namespaces(self), "this host refuses namespaces")


FLAVOURS = [Linux("linux-root", "linux", root=True), Linux("linux-user", "linux", root=False)]
