"""What git trusts in a host workspace: the files that would run a sandbox's code on the host.

sandboxd never runs git outside a guest, so the few facts that it needs are read from the files.
"""

import os
import re
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field

from sandboxd.errors import Unenforceable
from sandboxd.paths import within

_CONTROL = ("config", "config.worktree", "hooks", "commondir", "objects/info/alternates")
_WORKTREE_CONTROL = ("config.worktree", "commondir", "gitdir")
_EXPIRIES = ("reflogExpire", "reflogExpireUnreachable", "worktreePruneExpire")
_MAX_FILE, _MAX_PATHS = 1 << 20, 5000
_LINE = re.compile(r'\s*(?:\[\s*([\w.-]++)[^\]]*\])?\s*(?:([\w-]+)\s*=\s*((?:"(?:\\.|[^"\\])*"|[^#;"])*))?')


@dataclass
class Layout:
    protect: list[str] = field(default_factory=list)
    # Folders in which a sandbox may make no new name: git would adopt it as a submodule's repository.
    sealed: list[str] = field(default_factory=list)
    # Paths whose change by the host means that the layout must be read again.
    landmarks: list[str] = field(default_factory=list)
    # The repository of a linked worktree or a submodule, which lies outside the workspace.
    outside: str | None = None


def read_layout(workspace: str) -> Layout:
    entry = f"{workspace}/.git"
    layout = Layout()
    if os.path.isdir(entry):
        repository = os.path.realpath(entry)
        layout.protect += [entry] * os.path.islink(entry)
    elif os.path.isfile(entry):
        layout.protect.append(entry)
        repository = _repository_of(workspace, _pointer(entry, workspace, "gitdir:"))
        layout.outside = repository if repository and not within(repository, workspace) else None
    else:
        layout.landmarks.append(entry)
        return layout
    if repository:
        _add_repository(layout, repository, workspace)
    # If .git is spoilt, git takes a work tree with a HEAD in it for a bare repository, config and all.
    layout.protect += [f"{workspace}/HEAD"] * (not os.path.lexists(f"{workspace}/HEAD"))
    return layout


def worktrees(protected: Iterable[str]) -> dict[str, str]:
    """The linked worktrees among a layout's paths: the repository's folder for each, and its work tree."""
    folders = [os.path.dirname(path) for path in protected if re.search(r"/worktrees/[^/]+/gitdir$", path)]
    return {folder: _linked_tree(folder) for folder in folders}


def orphans(landmarks: list[str], modules: str) -> list[str]:
    """The `.git` files of submodules whose repository has gone from `modules`. One stops `git status`."""
    files = [
        f"{tree}/.git"
        for landmark in landmarks
        if landmark.endswith("/.gitmodules")
        for tree in _submodules(os.path.dirname(landmark))
    ]
    targets = {file: _pointer(file, os.path.dirname(file), "gitdir:") for file in files}
    return [file for file, target in targets.items() if within(target, modules) and not os.path.isdir(target)]


def identity() -> tuple[str, str] | None:
    """The name and address in the user's own git config."""
    values = {key: value for file in _user_configs() for key, value in _config(file)}
    return (
        (values["user.name"], values["user.email"]) if {"user.name", "user.email"} <= values.keys() else None
    )


def gitconfig(name: str, email: str) -> str:
    quoted = [re.sub(r'(["\\])', r"\\\1", text) for text in (name, email)]
    # `git gc` would else try to tidy the host's other worktrees, which a sandbox can neither see nor change.
    kept = "".join(f"\t{key} = never\n" for key in _EXPIRIES)
    return '[user]\n\tname = "{}"\n\temail = "{}"\n[gc]\n{}'.format(*quoted, kept)


def _repository_of(workspace: str, gitdir: str) -> str:
    """The repository that a .git file leads to, only if it points back. Anyone can write a .git file."""
    above, name = os.path.split(os.path.dirname(gitdir))
    if name == "worktrees" and _pointer(f"{gitdir}/gitdir", gitdir) == f"{workspace}/.git":
        return above if _pointer(f"{gitdir}/commondir", gitdir) == above else ""
    return gitdir if within(gitdir, workspace) or _work_tree(gitdir) == workspace else ""


def _add_repository(layout: Layout, gitdir: str, work_tree: str) -> None:
    layout.protect += [f"{gitdir}/{name}" for name in _CONTROL]
    for file in (*_user_configs(), f"{gitdir}/config", f"{gitdir}/config.worktree"):
        _add_config(layout, file, work_tree)
    # A clone that was made a submodule keeps its repository in the work tree.
    for inner in _submodules(work_tree):
        if os.path.isfile(f"{inner}/.git/config"):
            _check_size(layout, work_tree)
            _add_repository(layout, f"{inner}/.git", inner)
    layout.landmarks.append(f"{gitdir}/worktrees")
    for linked in _subfolders(f"{gitdir}/worktrees"):
        layout.protect += [f"{linked}/{name}" for name in _WORKTREE_CONTROL]
        layout.protect += filter(os.path.isfile, [_pointer(f"{linked}/gitdir", linked)])
        _add_config(layout, f"{linked}/config.worktree", _linked_tree(linked))
        _add_modules(layout, f"{linked}/modules")
    layout.landmarks.append(f"{work_tree}/.gitmodules")
    _add_modules(layout, f"{gitdir}/modules")


def _add_modules(layout: Layout, folder: str) -> None:
    (layout.sealed if os.path.isdir(folder) else layout.protect).append(folder)
    for module in _subfolders(folder):
        _check_size(layout, folder)
        if not os.path.isfile(f"{module}/config"):  # a submodule's name may hold slashes
            _add_modules(layout, module)
            continue
        work_tree = _work_tree(module)
        layout.protect += [f"{work_tree}/.git"] * bool(work_tree)
        _add_repository(layout, module, work_tree or module)


def _check_size(layout: Layout, folder: str) -> None:
    if len(layout.protect) + len(layout.sealed) > _MAX_PATHS:
        raise Unenforceable(f"{folder} holds too many submodules to protect")


def _user_configs() -> list[str]:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return [f"{folder}/git/config", os.path.expanduser("~/.gitconfig")]


def _add_config(layout: Layout, file: str, work_tree: str) -> None:
    for key, value in _config(file):
        if key == "core.hookspath":
            layout.protect.append(os.path.join(work_tree, os.path.expanduser(value)))
        elif key in ("include.path", "includeif.path"):
            included = os.path.normpath(os.path.join(os.path.dirname(file), os.path.expanduser(value)))
            if included not in layout.protect and len(layout.protect) < _MAX_PATHS:
                layout.protect.append(included)
                _add_config(layout, included, work_tree)


def _submodules(work_tree: str) -> list[str]:
    paths = [path for key, path in _config(f"{work_tree}/.gitmodules") if key == "submodule.path"]
    trees = (os.path.realpath(f"{work_tree}/{path}") for path in paths[:_MAX_PATHS])
    return [tree for tree in trees if tree.startswith(f"{work_tree}/")]


def _linked_tree(folder: str) -> str:
    return os.path.dirname(_pointer(f"{folder}/gitdir", folder))


def _work_tree(gitdir: str) -> str:
    value = dict(_config(f"{gitdir}/config")).get("core.worktree")
    return os.path.realpath(os.path.join(gitdir, value)) if value else ""


def _config(file: str) -> list[tuple[str, str]]:
    """Keys as `section.name`, in lower case and without their subsection."""
    values, section = [], ""
    for line in _text(file).removeprefix("\ufeff").splitlines():
        if found := _LINE.match(line):
            section = found[1] or section
            if found[2] and (value := re.sub(r'\\(.)|"', r"\1", found[3].strip())):
                values.append((f"{section}.{found[2]}".lower(), value))
    return values


def _pointer(file: str, base: str, prefix: str = "") -> str:
    target = _text(file).removeprefix(prefix).strip()
    return os.path.realpath(os.path.join(base, target)) if target else ""


def _text(file: str) -> str:
    """A sandbox may have made this path, so it could be a FIFO, a device or a huge file."""
    try:
        if not stat.S_ISREG(os.stat(file).st_mode):
            return ""
        with open(os.open(file, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as stream:
            return os.fsdecode(stream.read(_MAX_FILE) or b"").replace("\0", "")
    except OSError:
        return ""


def _subfolders(folder: str) -> list[str]:
    try:
        return [entry.path for entry in os.scandir(folder) if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []
