"""Who is calling: what a verified token says."""

from dataclasses import dataclass, field

from sandboxd.policy.model import Policy

DEFAULT = "default"


@dataclass(frozen=True, eq=False)
class Caller:
    subject: str = DEFAULT
    # The ids of the token's ancestors, oldest first, and last its own.
    lineage: tuple[str, ...] = ("embedded",)
    policy: Policy = field(default_factory=Policy)
    session: str | None = None
    admin: bool = False
    expires: float | None = None

    @property
    def token_id(self) -> str:
        return self.lineage[-1]
