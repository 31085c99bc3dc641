"""From a policy's paths to the host's: which are granted, and which stay guarded inside them."""

import os
import site
import sys
from dataclasses import dataclass, field
from functools import cache

from sandboxd import data
from sandboxd.backends.base import Grant, Guard
from sandboxd.errors import BadRequest, ExceedsCeiling, Unenforceable
from sandboxd.paths import cache_dir, default_state_dir, outermost, trace, within
from sandboxd.policy import Policy
from sandboxd.sessions import git
from sandboxd.sessions.settings import Settings


@dataclass
class Watch:
    """What a `Warden` looks after. See `git.Layout`."""

    guards: list[Guard] = field(default_factory=list)
    sealed: list[str] = field(default_factory=list)
    landmarks: list[str] = field(default_factory=list)


class Ceiling:
    """A node's ceiling, with its host paths resolved once: a link made later leads nowhere."""

    def __init__(self, policy: Policy, settings: Settings) -> None:
        self.policy = policy
        paths = policy.filesystem
        writable = [os.path.realpath(path) for path in filter(None, [settings.workspace, *paths.write])]
        self._real = {path: _resolve_grant(path, writable) for path in paths.read + paths.write}
        secrets = [credential.file for credential in policy.network.credentials if credential.file]
        hidden = [settings.state_dir, default_state_dir(), cache_dir(), *settings.hide, *secrets]
        self._own = _guards([*_own_code(), *settings.protect], hidden)

    def grants(self, policy: Policy, workspace: str, writable: bool) -> list[Grant]:
        write = outermost(policy.filesystem.write) if writable else []
        read = outermost(policy.filesystem.read + policy.filesystem.write)
        grants = [self._grant(path, True) for path in write]
        grants += [self._grant(path, False) for path in read if not within(path, *write)]
        return [grant for grant in grants if grant.writable or not within(grant.target, workspace)]

    def watch(self, policy: Policy, workspace: str, layout: git.Layout, changeable: list[str]) -> Watch:
        """Guards for a guest that can write to the `changeable` folders."""
        paths = policy.filesystem
        hide, protect = ([f"{workspace}/{path}" for path in each] for each in (paths.hide, paths.protect))
        # A link in the workspace may be a sandbox's, so it guards nothing outside.
        asked = [g for g in _guards(protect + layout.protect, hide) if within(g.path, workspace, *changeable)]
        return Watch(
            [
                guard
                for guard in sorted({*asked, *self._own})
                if guard.hidden or within(guard.path, *changeable)
            ],
            *(
                [path for path in each if within(path, *changeable)]
                for each in (layout.sealed, layout.landmarks)
            ),
        )

    def _grant(self, path: str, writable: bool) -> Grant:
        root = max((root for root in self._real if within(path, root)), key=len)
        source = self._real[root] + path[len(root) :]
        if trace(source)[0]:
            raise ExceedsCeiling(
                f"filesystem: {path} passes through a link, which could lead out of the ceiling"
            )
        if not os.path.exists(source):
            raise BadRequest(f"filesystem: {path} does not exist on the node")
        return Grant(source, path, writable)


def _resolve_grant(path: str, writable: list[str]) -> str:
    links, real = trace(path)
    if real == "/" or within(real, "/proc", "/dev"):
        raise Unenforceable(f"filesystem: {path} cannot be granted; name the folders that are needed")
    if any(within(link, *writable) for link in links):
        raise ExceedsCeiling(
            f"filesystem: {path} passes through a link that a sandbox can change; name its target"
        )
    return real


def _guards(protect: list[str], hide: list[str]) -> list[Guard]:
    """A path is guarded where it really lies, and so is each link on the way there."""
    guards = []
    for paths, hidden in ((protect, False), (hide, True)):
        for path in paths:
            links, real = trace(os.path.abspath(path))
            guards += [*map(Guard, links), Guard(real, hidden)]
    return guards


@cache
def _own_code() -> list[str]:
    """What the next sandboxd will load. A system interpreter's prefix is too much: it holds other things."""
    prefixes = [sys.prefix] if sys.prefix != sys.base_prefix else []
    libraries = [os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages()]
    found = [data.PACKAGE, data.PROFILES, sys.executable, *prefixes, *libraries]
    return outermost(path for path in found if os.path.exists(path))
