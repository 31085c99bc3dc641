"""Everyday git work in a host's repository: it works or says why not, and the host loses nothing."""

import pytest

from tests.sessions.test_host_workspaces import COMMIT, REPOSITORY

pytestmark = pytest.mark.backends("linux-user", "landlock-user", "landlock-root-abi2", "container")
LOCAL = "git -c protocol.file.allow=always"


@pytest.fixture
def workspace(scratch, host):
    host(f"{REPOSITORY.format('library')}; {REPOSITORY.format('w')}")
    return scratch / "w"


def test_branches_stashes_rebases_worktrees_submodules_and_gc(start, workspace, host):
    host(f"cd w; {LOCAL} submodule -q add ../library sub; git commit -qm sub; git branch base")
    session = start("--workspace", workspace).client().session()
    for command in (
        f"git switch -qc topic HEAD~ && {COMMIT} && git rebase -q base",
        "echo changed > new && git stash -q",
        "git stash pop -q && git commit -qam third",
        f"cd sub && {COMMIT} && cd .. && git commit -qam bump",
        "git worktree add -q tree && git -C tree commit -q --allow-empty -m aside",
        "git worktree remove tree",
        "git gc -q --prune=now && git -C sub gc -q",
    ):
        result = session.shell(command)
        assert (result.exit_code, result.denials) == (0, []), (command, result.stderr)
    assert (
        host("cd w; git fsck --no-dangling; git status -s; git log -3 --format=%s") == "bump\nthird\nsecond\n"
    )


def test_a_worktree_out_of_sight_outlasts_gc_and_prune(start, workspace, host):
    session = start("--workspace", workspace).client().session()
    session.shell("true")
    host(f"git -C w worktree add -q --detach ../linked; cd linked; {COMMIT}; touch staged; git add staged")
    host("touch -d 2001-01-01 w/.git/worktrees/linked/index")
    folder = workspace / ".git/worktrees/linked"
    before = sorted(folder.rglob("*"))
    result = session.shell("git gc -q --prune=now")
    assert (result.exit_code, result.stderr) == (0, "")
    session.shell("git worktree prune")
    assert sorted(folder.rglob("*")) == before
    assert host("cd linked; git status -s; git log -1 --format=%s") == "A  staged\nsecond\n"
    if session.info()["backend"] != "landlock":  # prune stops at a pointer, which may happen to come first
        assert session.shell("rm .git/worktrees/linked/index").exit_code == 1


@pytest.mark.backends("landlock-user")
def test_a_removed_worktree_stays_removed_unless_its_tree_is_left(start, workspace, host):
    host("cd w; git worktree add -q gone; git worktree add -q kept")
    session = start("--workspace", workspace).client().session()
    assert session.shell("git worktree remove gone").denials == []
    assert not (workspace / "gone").exists()
    assert session.shell("git worktree add -q gone").denials == []
    assert session.shell("rm -r .git/worktrees/kept kept/.git").denials
    assert (workspace / "kept/.git").exists() and (workspace / ".git/worktrees/kept/commondir").exists()


@pytest.mark.parametrize("other", [False, True], ids=["the first", "one more"])
def test_a_submodule_that_is_set_aside_leaves_git_working(start, workspace, host, other):
    host("git clone -q --bare library w/.git/library")
    if other:
        host(f"cd w; {LOCAL} submodule -q add ../library other; git commit -qm other")
    session = start("--workspace", workspace).client().session()
    result = session.shell(f"{LOCAL} submodule -q add $PWD/.git/library sub && touch sub/work")
    assert str(workspace / "sub/.git") in [denial["path"] for denial in result.denials]
    assert "sub" in host("git -C w status -s") and (workspace / "sub/work").exists()
    assert (workspace / "other/.git").exists() == other
