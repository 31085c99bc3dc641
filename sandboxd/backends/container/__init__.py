"""The `container` backend: each guest is PID 1 of a Docker or Podman container.

`inside`, `mounted`, `owners` and `setid` run in the container, on the standard library alone.
"""
