"""What embedded use keeps on disk: a state folder for each run, and a sandbox home for each workspace."""

import contextlib
import fcntl
import hashlib
import os
import time

from sandboxd.paths import cache_dir
from sandboxd.removal import remove_tree


def _cache_folder(name: str) -> str:
    folder = os.path.join(os.path.realpath(cache_dir()), name)
    os.makedirs(folder, 0o711, exist_ok=True)
    return folder


def new_run() -> str:
    """A state folder for this run. Those of runs that were killed go first."""
    runs = _cache_folder("runs")
    for entry in list(os.scandir(runs)):
        with contextlib.suppress(OSError):
            if time.time() - entry.stat().st_mtime > 60:  # a younger one may not have taken its lock yet
                with open(f"{entry.path}/lock", "ab") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove_tree(entry.path, unlock=True)
    return f"{runs}/{os.urandom(8).hex()}"


def home_for(folder: str, fresh: bool) -> str:
    home = f"{_cache_folder('homes')}/{hashlib.sha256(os.fsencode(folder)).hexdigest()[:24]}"
    if fresh and os.path.isdir(home):
        remove_tree(home, unlock=True)
    os.makedirs(home, 0o700, exist_ok=True)
    return home
