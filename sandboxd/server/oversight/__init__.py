"""The daemon's side of oversight: its options, its routes and the console."""
