import secrets

import pytest

from tests.conftest import open_folder
from tests.rig.kubernetes import running_fleet


@pytest.fixture(scope="module")
def fleet():
    """Three replicas of the base. While it lasts, the tests are in its network namespace."""
    with running_fleet(open_folder) as running:
        yield running


@pytest.fixture
def name():
    return f"name-{secrets.token_hex(4)}"
