"""The daemon's handle on one live guest: its cell, its channel, its proxy and its warden."""

import asyncio
import contextlib
import logging
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

from sandboxd.backends.base import USER, Cell, Guard, Plan
from sandboxd.backends.channel import Channel, Stream, parse_outcome
from sandboxd.errors import Busy, Denied, GuestLost, SandboxError
from sandboxd.guest import frames
from sandboxd.oversight.acts import Act
from sandboxd.policy import Policy
from sandboxd.sessions.grants import Watch
from sandboxd.sessions.pledges import Pledge, Pledges
from sandboxd.sessions.warden import Warden

if TYPE_CHECKING:
    from sandboxd.egress.proxy import Proxy
    from sandboxd.egress.vetting import Destination

Oversee = Callable[[Act, Callable[[], None]], AbstractAsyncContextManager[None]]
ANSWER_SECONDS = 60
MAX_DENIALS = 20
_LOOK_SECONDS = 0.5
_MAX_OWNERS = 1 << 16
log = logging.getLogger("sandboxd")


class Guest:
    def __init__(
        self,
        cell: Cell,
        plan: Plan,
        warden: Warden,
        survey: Callable[[], Awaitable[Warden]],
        pledges: Pledges | None,
        oversee: Oversee,
    ) -> None:
        self.cell, self.plan, self.policy = cell, plan, plan.policy
        self.calls: dict[Stream, Act] = {}
        self.last_used = time.monotonic()
        self.has_processes = self._suspect = False
        self.commands_started = 0
        self.ending: asyncio.Task[None] | None = None
        self.warden, self._survey, self._oversee = warden, survey, oversee
        self._pledges = pledges
        self._pledge: Pledge | None = None
        self._guarding = asyncio.Lock()
        self._denials: deque[tuple[float, dict[str, Any]]] = deque(maxlen=MAX_DENIALS * 5)
        self._unreported: list[dict[str, Any]] = []
        self._owners: dict[tuple[str, ...], int] = {}
        self._last_command: Act | None = None
        self._following: asyncio.Task[None] | None = None
        self._proxy: Proxy | None = None
        self.channel = Channel(self._on_connection, self._on_lost)

    async def connect(self, gitconfig: str) -> None:
        view, policy = self.cell.view, self.policy
        await asyncio.get_running_loop().connect_accepted_socket(lambda: self.channel, self.cell.socket)
        self.warden.keep_only(lambda guard: bool(view.locate([guard])))
        self._appoint(self.warden)
        env = {
            "HOME": view.home,
            "USER": USER,
            "LOGNAME": USER,
            "LANG": "C.UTF-8",
            "WORKSPACE": view.workspace,
        }
        passed = {name: os.environ[name] for name in policy.env.passed if name in os.environ}
        await self.ask(
            "configure",
            workspace=view.workspace,
            home=view.home,
            roots=[view.home, *view.roots],
            env=env | view.env | passed | policy.env.set,
            counters=view.counters,
            max_processes=policy.limits.processes,
            proxy_password=view.proxy_password,
            online=bool(policy.network.allow),
            gitconfig=gitconfig,
            **self._guarded(self.warden.watch),
        )

    def open(self, request: dict[str, Any], seconds: float | None, **more: Any) -> Stream:
        """Start a call. A guest that has not finished it in time is taken for dead."""
        stream = self.channel.open(request, **more)
        if seconds is not None:
            stream.deadline = self.channel.loop.call_later(seconds, self._on_overdue)
        return stream

    async def ask(self, op: str, **arguments: Any) -> Any:
        """One of the daemon's own calls."""
        with contextlib.closing(self.open({"op": op, **arguments}, ANSWER_SECONDS)) as stream:
            kind, payload = await stream.receive()
        return parse_outcome(payload) if kind == frames.END else None

    async def written(self) -> tuple[int, int]:
        """How much its processes have written: to a disk, and to anything."""
        try:
            to_disk, to_any = await self.ask("written")
            return int(to_disk), int(to_any)
        except (SandboxError, TypeError, ValueError):
            return 0, 0

    async def holds_results(self) -> bool:
        """Whether a spawned process has exited, and no one has been told how."""
        try:
            return await self.ask("holds_results") is True
        except SandboxError:
            return False

    @property
    def suspect(self) -> bool:
        """Whether the sandbox may have acted since the warden looked."""
        return self._suspect

    @suspect.setter
    def suspect(self, suspect: bool) -> None:
        if self._pledge and suspect != self._suspect:
            self._pledge.set_at_work(suspect)
        self._suspect = suspect

    @property
    def is_idle(self) -> bool:
        return not (self.calls or self.has_processes)

    def owner_for(self, act: Act) -> int:
        """Note that a command starts. Its processes carry this number, so revoking its token can end them."""
        lineage = act.caller.lineage
        if lineage not in self._owners and len(self._owners) == _MAX_OWNERS:
            self.end(GuestLost("the guest was restarted"))
            raise Busy("too many tokens have used this guest, so it was restarted")
        self.has_processes, self._last_command = True, act
        self.commands_started += 1
        return self._owners.setdefault(lineage, len(self._owners))

    def interrupt(self, chosen: Callable[[Act], bool], error: SandboxError) -> None:
        for stream, act in list(self.calls.items()):
            if chosen(act):
                stream.fail(error)

    async def kill(self, tokens: set[str] | None = None, limit: str | None = None) -> None:
        """Kill what these tokens and their descendants started, or everything."""
        owners = tokens and [owner for lineage, owner in self._owners.items() if tokens.intersection(lineage)]
        if tokens is not None and not owners:
            return
        if owners and len(owners) == len(self._owners) and not self.calls:
            # A command can shed its mark. With no one else's processes here, the sure way costs nothing.
            await asyncio.shield(self.end(GuestLost("the guest was ended, because a token was revoked")))
            return
        with contextlib.suppress(SandboxError):
            await self.ask("kill", owners=owners, limit=limit)

    def restrict(self, policy: Policy) -> None:
        """Take a policy that differs only in its hosts."""
        self.policy = policy
        if self._proxy:
            self._proxy.restrict(policy.network)

    def denials_since(self, moment: float) -> list[dict[str, Any]]:
        found = {denial["message"]: denial for at, denial in self._denials if at >= moment}
        reports, self._unreported = self._unreported, []
        return [*reports, *found.values()][:MAX_DENIALS]

    def is_stale(self) -> bool:
        return bool(self.warden.changed())

    def undo_changes(self) -> None:
        """Set aside what the sandbox did to guarded paths, if it could have done anything."""
        if self.suspect and (changed := self.warden.changed()):
            # A repository or worktree that appears during a command is that command's own, and stays open.
            if not any(act.action in ("exec", "unpack") for act in self.calls.values()):
                changed = [path for path in changed if path not in self.warden.watch.landmarks]
            self._unreported += self.warden.undo(changed)
        self.suspect = self.suspect and not self.is_idle

    def finish(self, stream: Stream) -> None:
        """A call is over. What it left running is followed until it ends."""
        stream.close()
        self.last_used = time.monotonic()
        try:
            self.undo_changes()
        finally:
            del self.calls[stream]
        self.follow()

    def follow(self) -> None:
        self.suspect = self.suspect and not self.is_idle
        if self.has_processes and not (self._following or self.ending):
            self._following = asyncio.create_task(self._follow())

    async def _follow(self) -> None:
        watched = any(not guard.hidden for guard in self.warden.watch.guards)
        try:
            while self.has_processes:
                started = self.commands_started
                with contextlib.closing(self.open({"op": "await_idle"}, None)) as stream:
                    while not stream.ended:
                        with contextlib.suppress(TimeoutError):
                            await asyncio.wait_for(stream.receive(), _LOOK_SECONDS if watched else None)
                        self.undo_changes()
                self.has_processes = started != self.commands_started or bool(self.channel.error)
            self.last_used = time.monotonic()
            self.undo_changes()
        except SandboxError:  # the guest has ended, and that has a last look of its own
            pass
        except OSError as error:
            self.end(GuestLost(f"a guarded path was changed, and cannot be set aside: {error.strerror}"))
        finally:
            self._following = None

    async def guard_anew(self, reloaded: bool = False) -> None:
        """Guard what the host has changed. Where a live guest cannot, this one ends."""
        async with self._guarding:
            try:
                self.undo_changes()
                if self.ending or not (reloaded or self.is_stale()):
                    return
                if self.suspect and not (self.warden.covered or reloaded):
                    return  # what is still changed is the sandbox's doing, and no mount needs renewing
                warden = await self._survey()
                warden.keep_only(lambda guard: bool(self.cell.view.locate([guard])))
                if warden.watch.guards == self.warden.watch.guards and not self.is_stale():
                    return
                if await self.cell.cover(warden.watch.guards):
                    await self.ask("guard", **self._guarded(warden.watch))
                    self._appoint(warden)
                    return
            except (SandboxError, OSError) as error:
                log.warning("cannot guard the workspace of %s anew: %s", self.plan.session, error)
            await asyncio.shield(
                self.end(GuestLost("the guest was restarted, because the host changed a guarded file"))
            )

    def end(self, error: SandboxError) -> "asyncio.Task[None]":
        self.channel.close(error)
        assert self.ending
        return self.ending

    def _appoint(self, warden: Warden) -> None:
        if self._pledges and not self.ending:
            old, self._pledge = self._pledge, self._pledges.make(warden, self.suspect)
            if old:
                old.close()
        self.warden = warden

    def _on_lost(self) -> None:
        self.ending = asyncio.create_task(self._clear_up())

    def _on_overdue(self) -> None:
        self.end(GuestLost("the session's guest stopped answering, so it was ended; its files are kept"))

    async def _clear_up(self) -> None:
        if self._proxy:
            self._proxy.close()
        await self.cell.end()
        settled = True
        try:
            self.undo_changes()
        except OSError as error:
            settled = False
            log.error(
                "a guarded path of %s was changed, and cannot be set aside: %s", self.plan.session, error
            )
        if pledge := self._pledge:
            self._pledge = None
            pledge.close(settled)
        for report in self._unreported:
            log.warning("%a", report["message"])

    def _guarded(self, watch: Watch) -> dict[str, list[str]]:
        inside: list[Guard] = self.cell.view.locate(watch.guards)
        return {
            "hidden": [guard.path for guard in inside if guard.hidden],
            "protected": [guard.path for guard in inside if not guard.hidden],
        }

    def _on_connection(self, stream: Stream) -> None:
        if self._proxy is None:
            # Most embedded runs never need it, and it is slow to load.
            from sandboxd.egress.proxy import Proxy

            self._proxy = Proxy(self.policy.network, self._egress, self.cell.view.proxy_password)
        self._proxy.serve(stream)

    @contextlib.asynccontextmanager
    async def _egress(self, to: "Destination", check: Callable[[], None]) -> AsyncIterator[None]:
        """A connection counts as an act of whoever ran the latest command."""
        if (command := self._last_command) is None:
            raise Denied("no command has run")
        facts = {"host": str(to.host), "port": to.port}
        try:
            act = Act("egress", command.caller, self.policy, command.session, command.workspace, facts=facts)
            async with self._oversee(act, check):
                yield
        except Denied as error:
            self._denials.append((time.monotonic(), {"kind": "network", **facts, "message": error.message}))
            raise
