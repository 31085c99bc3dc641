"""schemathesis against a real daemon and its OpenAPI document: no request may get a 500.

The generated commands run confined, with no network, and for two seconds at most.
"""

import subprocess
import sys
from pathlib import Path

from tests.conftest import NATIVE, open_folder
from tests.rig.daemon import Daemon

HOOKS = (
    'import schemathesis\nschemathesis.serializer.alias("application/x-tar", "application/octet-stream")\n'
)
CONFIG = """
hooks = "hooks.py"

[parameters]
"path.id" = "default"
"""

with open_folder() as folder, Daemon(NATIVE, folder, profile='limits.timeout = "2s"\n') as daemon:
    (folder / "schemathesis.toml").write_text(CONFIG)
    (folder / "hooks.py").write_text(HOOKS)
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{daemon.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {daemon.new_token('--admin')}"]
    command += [
        "--checks",
        "not_a_server_error,response_schema_conformance",
        "--max-examples",
        "200",
        "--seed",
        "1",
    ]
    command += ["--phases", "coverage,fuzzing", "--request-timeout", "20", *sys.argv[1:]]
    code = subprocess.run(command, cwd=folder, timeout=1800).returncode
sys.exit(code)
