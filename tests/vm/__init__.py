"""An older kernel with cgroup v2, under QEMU: `python -m tests.vm`."""
