"""`make soak` and `make fuzz`: long runs, which stay on loopback and stop by themselves."""
