"""The toolchains on the operator's PATH: what must be readable for them to work, and what must not."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from sandboxd.backends.base import Grant, Guard
from sandboxd.data import system_table
from sandboxd.paths import outermost, within

TABLE = system_table("toolchains")
DEFAULT_PATH = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"]


@dataclass
class Toolchains:
    path: list[str] = field(default_factory=list)
    grants: list[Grant] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)

    def env(self, home: str) -> dict[str, str]:
        """The variables that find them, and what a command installs into its own home."""
        return self.variables | {"PATH": ":".join([*self.path, f"{home}/.local/bin", f"{home}/.cargo/bin"])}


def toolchains(writable: Sequence[str] = ()) -> Toolchains:
    """A folder of PATH that the sandbox can write to, such as its virtualenv, never leads to a grant."""
    path = tuple(os.path.normpath(entry) for entry in os.get_exec_path() if entry.startswith("/"))
    own = frozenset(entry for entry in path if writable and within(entry, *writable))
    return _discover(path, own | {entry for entry in path if writable and within(_real(entry), *writable)})


_real = cache(os.path.realpath)


@cache
def _discover(path: tuple[str, ...], own: frozenset[str]) -> Toolchains:
    found = Toolchains(path=list(dict.fromkeys([*path, *DEFAULT_PATH])))
    folders: list[str] = []
    for entry in set(path) - own:
        if os.path.isdir(entry):
            folders += _folders_for(entry, found)
    folders += map(os.path.expanduser, TABLE["always"])
    home = _real(os.path.expanduser("~"))
    usable = [folder for folder in folders if os.path.isdir(folder) and not within(home, _real(folder))]
    # A link is granted under both names: scripts in it may have been installed under either.
    for folder in outermost(usable + [_real(folder) for folder in usable]):
        if not within(folder, *TABLE["system"]):
            found.grants.append(Grant(_real(folder), folder))
    return found


def _folders_for(entry: str, found: Toolchains) -> Iterator[str]:
    yield entry
    for manager in TABLE["managers"]:
        if within(entry, _root_of(manager)):
            yield from _managed(manager, found)
    prefix, name = os.path.split(entry)
    # ~/bin and ~/.local/bin lie beside the user's own data.
    if name in ("bin", "condabin") and prefix not in map(os.path.expanduser, ("~", "~/.local")):
        yield from _installation(prefix, found)


def _root_of(manager: dict[str, Any]) -> str:
    return os.path.normpath(
        os.environ.get(manager.get("variable", "")) or os.path.expanduser(manager["root"])
    )


def _managed(manager: dict[str, Any], found: Toolchains) -> Iterator[str]:
    root = _root_of(manager)
    if manager.get("export") and os.path.isdir(root):
        found.variables[manager["variable"]] = root
    yield from (os.path.normpath(os.path.join(root, name)) for name in manager["read"])
    if "needs" in manager:
        yield from _managed(manager["needs"], found)


def _installation(prefix: str, found: Toolchains) -> Iterator[str]:
    if not any(os.path.exists(os.path.join(prefix, marker)) for marker in TABLE["markers"]):
        yield from (os.path.join(prefix, name) for name in TABLE["siblings"])
        return
    yield prefix
    secrets = (os.path.join(prefix, name) for name in TABLE["credentials"])
    found.guards += [Guard(_real(secret), hidden=True) for secret in secrets if os.path.isfile(secret)]
    # A virtualenv's interpreter lives elsewhere.
    base = os.path.dirname(os.path.dirname(_real(os.path.join(prefix, "bin", "python"))))
    if base != _real(prefix) and glob.glob(os.path.join(glob.escape(base), "lib*", "python3*", "os.py")):
        yield from (os.path.join(base, name) for name in ("bin", *TABLE["siblings"]))
