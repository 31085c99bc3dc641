"""Which `path` patterns a file operation touches. It goes by names: the daemon opens no sandbox's path."""

import posixpath
import re
import sys
from fnmatch import fnmatchcase
from typing import NamedTuple

from sandboxd.paths import within
from sandboxd.wire import operations as wire

_WORKSPACE = "/workspace"
_FOLDS_CASE = sys.platform == "darwin"


class Place(NamedTuple):
    """`parts` are the names from the root, with the workspace at /workspace. None could be anywhere."""

    parts: list[str] | None
    is_tree: bool = False  # whether the operation reaches all that is beneath
    keeps_names: bool = False  # whether it leaves what is beneath under the names that it had


def places_of(request: wire.FileOperation, workspace: str) -> list[Place]:
    if isinstance(request, wire.Move):
        return [Place(_parts(path, workspace), True, True) for path in (request.path, request.to)]
    is_tree = isinstance(request, wire.Grep | wire.Pack | wire.Unpack) or getattr(request, "recursive", False)
    return [Place(_parts(request.path, workspace), is_tree)]


class PathPattern:
    def __init__(self, text: str, workspace: str) -> None:
        if "/" not in text.rstrip("/") and re.search(r"[*?[]", text):
            text = f"**/{text}"
        self._floats = text.startswith("**/") and text.rstrip("/").count("/") == 1
        self._steps = _names(posixpath.join(workspace, text), workspace)

    def matches(self, place: Place) -> bool:
        """Whether the place is what the pattern names, or lies beneath it."""
        return place.parts is not None and len(self._steps) in self._walk(place.parts)

    def may_match(self, place: Place) -> bool:
        """Whether the operation could reach what the pattern names without naming it."""
        if place.parts is None:
            return True
        return place.is_tree and not (place.keeps_names and self._floats) and bool(self._walk(place.parts))

    def _walk(self, parts: list[str]) -> set[int]:
        """How many steps of the pattern the names can have used up."""
        steps = self._steps
        reached = {0, 1} if steps[:1] == ["**"] else {0}
        for name in parts:
            if not reached or len(steps) in reached:
                break
            wild = {at for at in reached if steps[at] == "**"}
            reached = wild | {at + 1 for at in reached if name == steps[at] or fnmatchcase(name, steps[at])}
            for at in range(len(steps)):  # `**` may stand for no name at all
                if at in reached and steps[at] == "**":
                    reached.add(at + 1)
        return reached


def _parts(path: str, workspace: str) -> list[str] | None:
    """Outside the workspace are links of the system's, such as /proc/self/cwd, that may lead back in."""
    whole = posixpath.join(workspace, path)
    if ".." in path.split("/"):
        root = next((root for root in (workspace, _WORKSPACE) if within(whole, root)), None)
        if root is None or posixpath.normpath("." + whole[len(root) :]).partition("/")[0] == "..":
            return None
    real = posixpath.normpath("/" + whole.lstrip("/"))
    if within(real, "/proc", "/dev") and not within(real, "/dev/shm", workspace):
        return None
    return _names(real, workspace)


def _names(path: str, workspace: str) -> list[str]:
    path = posixpath.normpath("/" + path.lstrip("/"))
    if _FOLDS_CASE:
        path, workspace = path.lower(), workspace.lower()
    if within(path, workspace):
        path = _WORKSPACE + path[len(workspace) :]
    return [name for name in path.split("/") if name]
