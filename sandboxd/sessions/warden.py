"""Looking after guarded paths from outside the sandbox, where no command can stop the check.

A mount guards only what existed when it was made, and is lost when the host replaces the file. So each
guarded path is looked at before an operation and after a command. What the host changed is guarded anew.
What a sandbox may have made is set aside, never deleted. Where no mount guards a path, its original is kept
and put back.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

from sandboxd.backends.base import Guard
from sandboxd.paths import outermost, within
from sandboxd.sessions import git
from sandboxd.sessions.aside import set_aside, set_aside_new
from sandboxd.sessions.grants import Watch
from sandboxd.sessions.originals import Original

Signature = tuple[int, int, int] | None
_SHUT = (0, 0, 0)


def signature(path: str) -> Signature:
    """The inode alone will not do: file systems reuse its number at once."""
    try:
        status = os.lstat(path)
    except PermissionError:  # a command may have closed the folder, to hide what it made there
        return _SHUT
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size


class Warden:
    """The state of the watched paths at one moment, which was the host's doing.

    While a sandbox is at work, what lies there may be its doing. So what `elders` know is taken from them.
    """

    def __init__(
        self,
        watch: Watch,
        roots: list[str],
        covered: bool,
        covers_links: bool = True,
        elders: Sequence["Warden"] = (),
    ) -> None:
        self.watch, self.covered, self._roots = watch, covered, roots
        protected = self._protected()
        paths = [guard.path for guard in watch.guards] + watch.sealed + watch.landmarks
        self._seen = {path: signature(path) for path in paths}
        self._names = {folder: _names_in(folder) for folder in watch.sealed}
        self._worktrees = git.worktrees(protected)
        known: dict[str, Original] = {}
        for elder in elders:
            known |= elder._originals
            self._worktrees |= {at: tree for at, tree in elder._worktrees.items() if f"{at}/gitdir" in known}
            self._seen |= {path: None for path in protected & elder._protected() if elder._lacks(path)}
            for folder in self._names.keys() & elder._names.keys():
                self._names[folder], self._seen[folder] = elder._names[folder], elder._seen[folder]
        bare = outermost(
            path
            for path in protected
            if path in known or self._seen[path] not in (None, _SHUT)
            if not covered or (not covers_links and (path in known or os.path.islink(path)))
        )
        self._originals: dict[str, Original] = {
            path: known.get(path) or Original(path, roots) for path in bare
        }
        self._seen = {path: seen for path, seen in self._seen.items() if not within(path, *bare)}
        if covered:  # not watched, since the host works in these folders; the pointers in them are
            watch.guards += [Guard(folder) for folder in self._foreign_worktrees() if folder not in protected]

    def keep_only(self, visible: Callable[[Guard], bool]) -> None:
        """Stop watching the guards that turned out to lie nowhere in the sandbox."""
        kept = [guard for guard in self.watch.guards if visible(guard)]
        for path in {guard.path for guard in self.watch.guards} - {guard.path for guard in kept}:
            self._seen.pop(path, None)
            self._originals.pop(path, None)
        self.watch.guards = kept

    def changed(self) -> list[str]:
        kept = [path for path, original in self._originals.items() if original.changed()]
        return kept + [path for path, seen in self._seen.items() if signature(path) != seen]

    def undo(self, changed: list[str]) -> list[dict[str, Any]]:
        """Set aside what a sandbox may have done, and report it. What `changed` then finds is the host's."""
        reports, faults, protected = [], [], self._protected()
        removed = self._removed_worktrees()
        for path in changed:
            try:
                if path in self._originals and within(path, *removed):
                    del self._originals[path]
                elif path in self._originals:
                    reports.append(self._originals[path].restore())
                elif path in self._names:
                    top = min((folder for folder in self._names if within(path, folder)), key=len)
                    reports.append(set_aside_new(path, self._names[path], top, self._roots))
                elif path in protected and self._lacks(path):
                    reports.append(set_aside(path, self._roots))
                if path in self._names or path.endswith("/modules"):
                    files = sorted({*git.orphans(self.watch.landmarks, path)} - protected)
                    reports += [set_aside(file, self._roots) for file in files]
            except OSError as error:  # one that fails must not shield the rest
                faults.append(error)
        if faults:
            raise faults[0]
        for path in {*self.watch.sealed, *self.watch.landmarks} & {*changed} & self._seen.keys():
            self._seen[path] = signature(path)
        return [report for report in reports if report]

    def _foreign_worktrees(self) -> list[str]:
        """Git takes a worktree that it cannot see for deleted, and would prune its HEAD and its index."""
        return [
            folder
            for folder, tree in sorted(self._worktrees.items())
            if not within(tree, *self._roots) and os.path.isfile(f"{tree}/.git")
        ]

    def _removed_worktrees(self) -> list[str]:
        """Both folders of each worktree in the grants that is gone whole: git has nothing to follow."""
        return [
            path
            for folder, tree in self._worktrees.items()
            if within(os.path.dirname(tree), *self._roots) and tree not in self._roots
            if not (os.path.lexists(folder) or os.path.lexists(tree))
            for path in (folder, tree)
        ]

    def _protected(self) -> set[str]:
        return {guard.path for guard in self.watch.guards if not guard.hidden}

    def _lacks(self, path: str) -> bool:
        return self._seen.get(path, _SHUT) is None


def _names_in(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder))
    except OSError:
        return set()
