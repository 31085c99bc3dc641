"""Backends start a guest under a policy, say what they enforce, and end everything inside.

This file imports nothing, because the fork servers import modules from beneath it and must stay small.
"""
