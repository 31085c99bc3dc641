"""The warden where no mount guards a path: what it restores, what it sets aside, and what it costs."""

import os
import subprocess
from pathlib import Path

import pytest

from sandboxd.backends.base import Guard
from sandboxd.errors import Unenforceable
from sandboxd.sessions import originals
from sandboxd.sessions.grants import Watch
from sandboxd.sessions.warden import Warden
from tests.rig import eventually, need_programs
from tests.rig.daemon import run


def make_tree(root, files):
    (root / "top/tree/sub").mkdir(parents=True)
    for number in range(files):
        (root / f"top/tree/sub/{number}").write_text(f"file {number}")
    (root / "top/tree/run").write_text("original")
    (root / "top/tree/run").chmod(0o750)
    (root / "top/tree/link").symlink_to("run")
    return root / "top/tree"


def guarding(root, *paths, sealed=(), **options):
    watch = Watch([Guard(str(path)) for path in paths], [str(path) for path in sealed])
    return Warden(watch, [str(root)], **{"covered": False, **options})


def state_of(tree):
    def content(path):
        return os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()

    return {path: (path.lstat().st_mode, content(path)) for path in (tree.parent, tree, *tree.rglob("*"))}


CHANGES = [
    "printf planted! > top/tree/run",
    "cp -p top/tree/run old; printf planted! > top/tree/run; touch -r old top/tree/run",
    "ln top/tree/sub/1 alias; echo planted >> alias; rm alias",
    "echo planted > top/tree/sub/new; chmod 0 top/tree/sub top/tree top",
    "rm -r top/tree/sub; echo planted > top/tree/sub",
    "mv top away; cp -a away top; echo planted > top/tree/sub/0",
    "mv top away; ln -s away top",
    "ln -sf planted top/tree/link; chmod 777 top/tree/run",
    "rm top/tree/run; mkfifo top/tree/run",
    "cd top/tree; seq 2000 2 4400 | xargs touch; echo planted > new",
    "rm -r top",
]


@pytest.mark.parametrize("files", [2, 100], ids=["looked at", "watched"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_tree_is_restored_and_the_change_kept(scratch, files, change):
    tree = make_tree(scratch, files)
    before, warden = state_of(tree), guarding(scratch, tree)
    assert not warden.changed()
    subprocess.run(change, shell=True, cwd=scratch, check=True)
    (report,) = warden.undo(warden.changed())
    tree.parent.chmod(before[tree.parent][0])
    assert state_of(tree) == before and not warden.changed()
    if "echo planted" in change or "printf planted" in change:
        assert run(["grep", "-rq", "planted", report["setAsideAs"]]).returncode == 0
    (tree / "run").write_text("again...")
    assert warden.changed()


def test_a_link_on_the_way_leads_nowhere(scratch):
    (scratch / "w").mkdir()
    tree, outside = make_tree(scratch / "w", 1), make_tree(scratch, 3)
    before, warden = state_of(outside), guarding(scratch / "w", tree)
    subprocess.run("rm -r top; ln -s ../top top", shell=True, cwd=scratch / "w", check=True)
    warden.undo(warden.changed())
    assert state_of(outside) == before and not tree.parent.is_symlink()


def test_an_untouched_tree_is_not_walked(scratch, monkeypatch):
    warden = guarding(scratch, make_tree(scratch, 500))
    warden.changed()
    looked, lstat = [], os.lstat
    monkeypatch.setattr(os, "lstat", lambda path, **more: looked.append(path) or lstat(path, **more))
    assert not warden.changed() and len(looked) < 5


def test_a_tree_too_large_to_keep_is_refused(scratch):
    with (scratch / "large").open("wb") as file:
        file.truncate(originals.MAX_BYTES + 1)
    with pytest.raises(Unenforceable, match="too large to protect"):
        guarding(scratch, scratch / "large")


def test_planted_bytecode_does_not_stay(scratch):
    tree = make_tree(scratch, 1)
    warden = guarding(scratch, tree)
    (tree / "__pycache__").mkdir()
    (tree / "__pycache__/run.pyc").touch()
    assert warden.undo(warden.changed()) == []
    assert not list(scratch.rglob("*.pyc")) and not warden.changed()


def test_a_new_warden_takes_no_change_for_the_original(scratch):
    paths = [make_tree(scratch, 1) / "run", scratch / "absent"]
    elder = guarding(scratch, *paths)
    for path in paths:
        path.write_text("planted")
    warden = guarding(scratch, *paths, elders=[elder])
    warden.undo(warden.changed())
    assert paths[0].read_text() == "original" and not paths[1].exists() and not elder.changed()


def test_only_links_are_restored_where_mounts_cover_the_rest(scratch):
    tree = make_tree(scratch, 1)
    warden = guarding(scratch, tree / "run", tree / "link", covered=True, covers_links=False)
    (tree / "link").unlink()
    (tree / "run").write_text("the host's")
    warden.undo(warden.changed())
    assert (tree / "link").read_text() == "the host's"


def test_nothing_new_stays_in_a_sealed_folder_under_any_name(scratch):
    modules = scratch / "modules"
    (modules / "lib").mkdir(parents=True)
    warden = guarding(scratch, sealed=[modules, modules / "lib"], covered=True)
    (modules / "lib/new.sandboxd-set-aside-1").mkdir()
    (report,) = warden.undo(warden.changed())
    assert list(modules.rglob("*")) == [modules / "lib"] and list(Path(report["setAsideAs"]).iterdir())


@pytest.fixture
def repository(flavour, scratch, start):
    need_programs("git")
    run(["git", "init", "-q", scratch])
    flavour.own(scratch)
    return start("--workspace", scratch).client().session(), scratch / ".git/config"


@pytest.mark.backends("landlock-user")
def test_a_change_that_keeps_coming_is_never_adopted(repository):
    session, config = repository
    before = config.read_text()
    session.spawn("until [ -e stop ]; do echo '# planted' >> .git/config; done")
    for _ in range(50):
        session.shell("true")
    session.destroy()
    assert config.read_text() == before


@pytest.mark.backends("landlock-user")
def test_a_sibling_does_not_adopt_a_change(repository):
    session, config = repository
    before, sibling = config.read_text(), session.narrow({"limits": {"memory": "1GiB"}})
    session.spawn(
        "until [ -e go ]; do sleep 0.02; done; echo '# planted' >> .git/config; touch went; sleep 300"
    )
    config.parents[1].joinpath("go").touch()
    eventually(config.parents[1].joinpath("went").exists)
    sibling.spawn("sleep 300")
    for each in (session, sibling):
        each.shell("true")
    assert config.read_text() == before
