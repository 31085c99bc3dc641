"""Which guest serves a policy. Two policies share one only if they confine alike."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property

from sandboxd.policy import Policy
from sandboxd.wire.operations import Operation, ProcessOperation

MAIN = "main"
# The daemon enforces these for each call, so they need no guest of their own.
_PER_CALL = ("ops", "images", "limits.timeout", "limits.output", "rules")
# A command can do whatever its mounts allow, so it takes both of these rights to have either.
_CHANGES = frozenset(["write", "delete"])
Key = tuple[str, bool]


def confinement(policy: Policy) -> str:
    """A digest of all that the kernel and the proxy enforce."""
    kept = {key: _unordered(value) for key, value in policy.said.items() if key not in _PER_CALL}
    kept["rules"] = _unordered(
        [rule.model_dump() for rule in policy.rules if rule.host or rule.op == "egress"]
    )
    kept["writes"] = _CHANGES.issubset(policy.ops)
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()[:24]


def confines_alike(first: Policy, second: Policy) -> bool:
    """Whether the guests of one serve the other too."""
    return first is second or (
        set(first.ops) == set(second.ops) and confinement(first) == confinement(second)
    )


@dataclass(frozen=True)
class Scope:
    """The policy of one caller on one session."""

    policy: Policy
    session_policy: Policy

    @cached_property
    def name(self) -> str:
        """Names the home and temp folders. The session's own keep theirs, however it is narrowed."""
        if self.policy is self.session_policy:
            return MAIN
        digest = confinement(self.policy)
        return MAIN if digest == confinement(self.session_policy) else digest

    def key(self, request: Operation | None = None) -> Key:
        """The guest's folders, and whether it may write to the host's.

        With only one of `write` and `delete`, file operations get a second guest that runs no commands.
        """
        if request is None or isinstance(request, ProcessOperation):
            return self.name, _CHANGES.issubset(self.policy.ops)
        return self.name, not _CHANGES.isdisjoint(self.policy.ops)


def _unordered(value: object) -> object:
    return sorted({json.dumps(item, sort_keys=True) for item in value}) if isinstance(value, list) else value
