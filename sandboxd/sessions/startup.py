"""Choosing a backend by doing: a real guest must start under the ceiling. There is no unconfined mode."""

from typing import Any

from sandboxd.backends import choice
from sandboxd.errors import GuestLost, Unenforceable
from sandboxd.policy import Policy
from sandboxd.policy.caller import DEFAULT
from sandboxd.sessions.grants import Ceiling
from sandboxd.sessions.guest import Oversee
from sandboxd.sessions.registry import Registry
from sandboxd.sessions.session import Host
from sandboxd.sessions.settings import Settings
from sandboxd.sessions.store import Store


async def start(settings: Settings, store: Store, oversee: Oversee) -> tuple[Host, Registry, dict[str, Any]]:
    ceiling, reasons = Ceiling(settings.ceiling, settings), {}
    for name in choice.candidates(settings.backend, settings.ceiling):
        try:
            host = Host(settings, store, choice.make_backend(name, settings.options), ceiling, oversee)
            return host, *await _prove(host)
        except (Unenforceable, GuestLost) as error:
            reasons[name] = error.message
    said = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
    raise Unenforceable(
        f"cannot confine commands here ({said}); `sandboxd doctor` says what to do", reasons=reasons
    )


async def _prove(host: Host) -> tuple[Registry, dict[str, Any]]:
    """The proof is the default session, if it is about to be used or lies on the host; else a throwaway."""
    settings, kept = host.settings, False
    try:
        sessions = Registry(host)
        name = DEFAULT if settings.options.visitor or settings.workspace else None
        session = sessions.draft(DEFAULT, name, Policy(), {}, None)
        host.store.create(session.id)
        try:
            enforced = (await session.start()).cell.enforced
            if kept := settings.options.visitor:
                sessions.add(session)
        finally:
            if not kept:
                await session.close(GuestLost("the probe is over"))
                host.store.discard(session.id)
    except BaseException:
        await host.backend.close()
        raise
    return sessions, enforced
