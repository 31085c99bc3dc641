"""The `linux` backend: namespaces, a built root, Landlock, seccomp and cgroups, one module each.

`backend` and `cgroups` run in the daemon. The rest runs in the fork server, and `confine` shows its order.
"""
