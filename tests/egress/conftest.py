import pytest

from tests.rig import need_programs
from tests.rig.web import serving


@pytest.fixture
def site(scratch):
    need_programs("curl")
    (scratch / "site").mkdir()
    (scratch / "site" / "page").write_text("hello")
    return scratch / "site"


@pytest.fixture
def server(site):
    with serving(site) as server:
        yield server
