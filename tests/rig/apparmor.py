"""AppArmor's own parser."""

import re

from tests.rig import need_programs
from tests.rig.daemon import run


def parse(profile, *flags):
    """A parser older than 4.0, such as Debian 12's, gets the profile without the two lines that need it."""
    need_programs("apparmor_parser")
    if re.search(r"version [23]\.", run(["apparmor_parser", "--version"]).stdout):
        profile = profile.replace("abi/4.0", "abi/3.0").replace("  userns,\n", "")
    done = run(["apparmor_parser", "--skip-cache", *flags], input=profile)
    assert done.returncode == 0, done.stderr
