"""The harnesses' own suites, and agent loops, against a real daemon. They need the `harnesses` extra."""

import os
import socket
import tempfile
from pathlib import Path

import pytest

from sandboxd.adapters import lease
from tests.conftest import open_folder
from tests.harnesses.repair import Repair

# Some of these are read when a harness is imported.
os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    LANGCHAIN_TRACING_V2="false",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    MSWEA_SILENT_STARTUP="1",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    OTEL_SDK_DISABLED="true",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
)
os.environ.pop("INSPECT_TELEMETRY", None)


def pytest_configure(config):
    config.pluginmanager.import_plugin("anyio.pytest_plugin")
    for name in ("benchmark", "vcr"):  # langchain-tests marks suites that are not run here
        config.addinivalue_line("markers", name)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="package", autouse=True)
def _own_folders():
    with open_folder() as folder, pytest.MonkeyPatch.context() as patch:
        for name in ("XDG_DATA_HOME", "XDG_CONFIG_HOME"):
            patch.setenv(name, str(folder))
        yield


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    """A harness that tries to call home is stopped at the look-up, and fails the test."""
    asked, look_up = [], socket.getaddrinfo

    def guarded(host, *rest, **named):
        if host not in ("127.0.0.1", "localhost", None):
            asked.append(host)
            raise socket.gaierror(f"the tests stay on loopback, and {host} is not")
        return look_up(host, *rest, **named)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not asked


@pytest.fixture
def remote(daemon, monkeypatch):
    """The daemon, named in the environment as a user would."""
    monkeypatch.setenv("SANDBOX_URL", daemon.url)
    monkeypatch.setenv("SANDBOX_TOKEN", daemon.token)
    return daemon


@pytest.fixture(params=["remote", "embedded"])
def anywhere(request, flavour):
    if request.param == "remote":
        request.getfixturevalue("remote")
    yield
    while lease._nodes:  # else they would outlast the tests' cache folder
        lease._nodes.popitem()[1].close()


@pytest.fixture
def repair():
    # A sandbox has a /tmp of its own, so a write to the host's would only land there.
    with tempfile.TemporaryDirectory(prefix="sbx-", dir=Path.home()) as folder:
        yield Repair(Path(folder))
