"""What a sandbox may do: the model, its profiles, and narrowing. No I/O beyond loading a profile."""

from sandboxd.policy.model import Op, Policy
from sandboxd.policy.narrowing import intersect, narrow
from sandboxd.policy.profiles import as_ceiling, built_in, load_profile, parse_policy, with_hosts

__all__ = [
    "Op",
    "Policy",
    "as_ceiling",
    "built_in",
    "intersect",
    "load_profile",
    "narrow",
    "parse_policy",
    "with_hosts",
]
