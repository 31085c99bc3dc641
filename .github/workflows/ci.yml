name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # .ci/run installs Debian 12's packages, boots its kernel, and tests confinement as root.
    container:
      image: python:3.11-bookworm
      options: --privileged --init --volume /tmp --cgroupns host
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - name: Let ordinary users make namespaces, as Debian does
        run: echo 0 > /proc/sys/kernel/apparmor_restrict_unprivileged_userns
      - run: bash .ci/run

  macos:
    runs-on: macos-15
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m venv .venv && .venv/bin/pip install --constraint constraints.txt --editable '.[test]'
      - run: .venv/bin/sandboxd doctor --backend seatbelt
      - run: .venv/bin/pytest tests/backends/seatbelt
      - name: Show what Seatbelt refused
        if: failure()
        run: log show --last 10m --style compact --predicate 'sender == "Sandbox"' | tail -n 300

  windows:
    runs-on: windows-2025
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install --constraint constraints.txt ".[test]"
      - run: sandbox --help
      # The shared fixtures start daemons, which Windows cannot.
      - run: python -m pytest --noconftest tests/windows/test_alone.py
