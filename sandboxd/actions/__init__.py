"""Harnsy actions, version 1 of their contract, on the public client."""
