"""The sync and async clients, over one core. Imports nothing of the daemon, and works on Windows."""
