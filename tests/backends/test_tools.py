import tomllib
from pathlib import Path

import pytest

from tests.rig import need_programs

CASES = tomllib.loads(Path(__file__).with_name("tools.toml").read_text("utf-8"))


@pytest.mark.parametrize("name", CASES)
def test_ordinary_work(session, name):
    command = CASES[name]["command"]
    need_programs(*(tool for tool in ("node", "cargo", "java", "git", "make") if f"{tool} " in command))
    need_programs(*["cc"] * ("make " in command or "cargo " in command))
    result = session.shell(command, timeout=120)
    assert (result.exit_code, result.stdout.strip()) == (0, CASES[name]["stdout"]), result
