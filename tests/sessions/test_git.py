"""Reading git's files as people save them, and as a sandbox may have spoilt them."""

import pytest

from sandboxd.sessions import git


@pytest.fixture
def config(scratch):
    (scratch / ".git").mkdir()
    return scratch / ".git/config"


@pytest.mark.parametrize("start", ["", "\ufeff"], ids=["clean", "BOM"])
@pytest.mark.parametrize("end", ["\n", "\r\n"], ids=["LF", "CRLF"])
def test_the_hooks_folder_is_found(scratch, config, start, end):
    config.write_bytes(f'{start}[core]{end}\thooksPath = "my hooks" ; shared{end}'.encode())
    assert f"{scratch}/my hooks" in git.read_layout(str(scratch)).protect


def test_a_section_that_never_closes_is_passed_over(scratch, config):
    config.write_text(f"[{'a' * 900_000}\n[core]\nhooksPath = hooks\n")
    assert f"{scratch}/hooks" in git.read_layout(str(scratch)).protect
