"""Watching over what the ceiling allows: rules, approvals and the audit chain."""
