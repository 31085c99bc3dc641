"""The client and `sandbox`, with what Windows lacks taken away, against a real daemon."""

import pytest

from tests.windows.test_alone import SANDBOX, on_windows

pytestmark = pytest.mark.native


@pytest.fixture
def env(daemon, session):
    return {"SANDBOX_URL": daemon.url, "SANDBOX_TOKEN": daemon.token, "SANDBOX_SESSION": session.id}


def test_both_clients(env, scratch):
    (scratch / "out" / "sub").mkdir(parents=True)
    (scratch / "out" / "sub" / "f").write_text("content")
    code = """
import asyncio, sandboxd
with sandboxd.Client() as client:
    session = client.session()
    session.push("out", "there")
    session.pull("there", "back")
    session.download("there/sub/f", "file")

async def main():
    async with sandboxd.AsyncClient() as client:
        print((await client.session().shell("cat there/sub/f")).stdout)
asyncio.run(main())
"""
    done = on_windows(code, env=env, cwd=scratch)
    assert done.stdout == "content\n", done.stderr
    assert (scratch / "back" / "sub" / "f").read_text() == (scratch / "file").read_text() == "content"


def test_the_command_line(env, scratch):
    (scratch / "narrow.toml").write_text('[filesystem]\nworkspace = "read"\n')
    done = on_windows(SANDBOX, "exec", "tee f; exit 3", env=env, input="piped")
    assert (done.returncode, done.stdout) == (3, "piped"), done.stderr
    done = on_windows(SANDBOX, "exec", "--profile", scratch / "narrow.toml", "rm f; cat f", env=env)
    assert done.stdout == "piped", done.stderr
    assert "needs a Unix terminal" in on_windows(SANDBOX, "shell", env=env).stderr
