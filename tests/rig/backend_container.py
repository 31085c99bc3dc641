"""The flavour of the `container` backend: a Debian image on a private Docker engine."""

from tests.rig.docker import DEBIAN
from tests.rig.flavour import Flavour

# The tool cases whose programs the image lacks. `test_container.py` runs them on the host's, through grants.
ELSEWHERE = ("node_child_output", "cargo_from_the_home_folder", "runtimes_that_reserve_address_space")


class Container(Flavour):
    engine = None
    tested_elsewhere = ELSEWHERE

    def require(self, request):
        super().require(request)
        Container.engine = request.getfixturevalue("docker_engine")
        assert Container.engine.debian

    def profile(self, text):
        return text if "image" in text else f'image = "{DEBIAN}"\n{text}'

    def env(self, home):
        return super().env(home) | self.engine.env


FLAVOURS = [Container("container", "container", root=True)]
