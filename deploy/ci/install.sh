#!/bin/bash
# The composite action's one step: install sandboxd outside the checkout, and prove that it confines.
set -euo pipefail

root=$(mktemp -d "$RUNNER_TEMP/sandboxd.XXXXXX")
# Python would import from the current folder, and the checkout is not trusted.
mkdir "$root/bin" "$root/trial"
cd "$root/trial"

"$INPUT_PYTHON" -I -m venv "$root/venv"
"$root/venv/bin/python" -I -m pip install --quiet --disable-pip-version-check \
  --constraint "$GITHUB_ACTION_PATH/constraints.txt" "$GITHUB_ACTION_PATH"
# Only these two go on PATH, so the job's own Python stays first.
ln -s "$root/venv/bin/sandbox" "$root/venv/bin/sandboxd" "$root/bin"
echo "$root/bin" >> "$GITHUB_PATH"

restricted=/proc/sys/kernel/apparmor_restrict_unprivileged_userns
if [[ $INPUT_APPARMOR == true && -r $restricted && $(<"$restricted") == 1 ]]; then
  "$root/bin/sandboxd" doctor --apparmor > "$root/apparmor"
  sudo --non-interactive apparmor_parser --replace "$root/apparmor" ||
    echo "::notice::sandboxd could not load its AppArmor profile, so the linux backend is not available"
fi

# A step's `shell` takes no variable or expression, so the profile has a fixed place.
profile=$HOME/.config/sandboxd/ci.toml
mkdir -p "${profile%/*}"
printf '%s\n' "${INPUT_PROFILE:-extends = \"worktree\"}" > "$profile"

backend=$("$root/bin/sandbox" status --json --profile "$profile" |
  "$root/venv/bin/python" -I -c 'import json, sys; print(json.load(sys.stdin)["backend"])')
echo "backend=$backend" >> "$GITHUB_OUTPUT"
echo "sandboxd confines steps with the $backend backend"
