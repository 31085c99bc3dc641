"""Deny, ask and allow rules: what an operator decides about a call that the ceiling would let through."""

from typing import Literal

from sandboxd.validation import Model


class Rule(Model):
    decision: Literal["deny", "ask", "allow"]
    op: str | None = None
    command: str | None = None
    path: str | None = None
    host: str | None = None
    reason: str = ""
