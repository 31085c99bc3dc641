name: sandboxd
description: "Installs sandboxd, so that `shell: sandbox exec --script {0}` confines a step."
branding:
  icon: box
  color: gray-dark

inputs:
  python:
    description: A Python of version 3.11 or later.
    default: python3
  profile:
    description: A profile's TOML. It is saved outside the checkout, as ~/.config/sandboxd/ci.toml.
    default: ""
  apparmor:
    description: Whether to load the AppArmor profile that the linux backend needs on Ubuntu, with sudo.
    default: "true"

outputs:
  backend:
    description: The backend that confines the job's steps.
    value: ${{ steps.install.outputs.backend }}

runs:
  using: composite
  steps:
    - id: install
      shell: bash
      env:
        INPUT_PYTHON: ${{ inputs.python }}
        INPUT_PROFILE: ${{ inputs.profile }}
        INPUT_APPARMOR: ${{ inputs.apparmor }}
      run: bash "$GITHUB_ACTION_PATH/deploy/ci/install.sh"
