"""Choosing a backend by doing: a real guest must start under the ceiling. There is no unconfined mode."""

from typing import Any

from sandboxd.backends import choice
from sandboxd.errors import GuestLost, Unenforceable
from sandboxd.policy import Policy
from sandboxd.policy.caller import DEFAULT, Caller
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
    """A visitor proves itself on the session that it is about to use, and a daemon on one it throws away."""
    keep = host.settings.options.visitor
    try:
        sessions = Registry(host)
        session = sessions.draft(DEFAULT, DEFAULT if keep else None, Policy(), {}, None)
        host.store.create(session.id)
        try:
            scope = session.scope(Caller())
            enforced = (await session.guest(scope, scope.key())).cell.enforced
        except BaseException:
            keep = False
            raise
        finally:
            if keep:
                sessions.add(session)
            else:
                await session.close(GuestLost("the probe is over"))
                host.store.discard(session.id)
    except BaseException:
        await host.backend.close()
        raise
    return sessions, enforced
