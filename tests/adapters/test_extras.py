"""Without a harness's package, its adapter names the extra to install."""

import sys

import pytest

from tests.rig.daemon import run


def without(package, folder):
    (folder / f"{package}.py").write_text(f"raise ModuleNotFoundError('No module named {package}')")
    return {"PYTHONPATH": str(folder)}


def test_an_adapter_names_its_extra(scratch):
    done = run(
        [sys.executable, "-c", "import sandboxd.adapters.openai_agents"], env=without("agents", scratch)
    )
    assert done.stderr.endswith("pip install 'sandboxd[openai-agents]'\n")


@pytest.mark.native
def test_mcp_names_its_extra_on_both_transports(start, scratch):
    daemon = start(env=without("mcp", scratch))
    answer, done = daemon.http("POST", "/mcp", {}), daemon.run("sandbox", "mcp")
    assert answer.status == 501 and "sandboxd[mcp]" in answer.message
    assert done.returncode == 1 and "sandboxd[mcp]" in done.stderr and len(done.stderr.splitlines()) == 1
