"""The `container` backend: each guest is PID 1 of a Docker or Podman container.

`inside`, `setid` and `owners` run in the container, on the standard library alone. The rest is the daemon's.
"""
