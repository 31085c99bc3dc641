"""A node: its sessions, and the one path that every act takes, whether it came by HTTP, MCP or a call."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from typing import Any, Self

from sandboxd.errors import (
    AlreadyExists,
    Busy,
    ExceedsCeiling,
    GuestLost,
    Unauthorized,
    Unavailable,
    describe,
)
from sandboxd.oversight.acts import Act, Overseer
from sandboxd.policy import Policy, intersect, narrow
from sandboxd.policy.caller import DEFAULT, Caller
from sandboxd.policy.narrowing import widening
from sandboxd.sessions import calls, startup, upkeep
from sandboxd.sessions.calls import Call, Exchange
from sandboxd.sessions.grants import Ceiling
from sandboxd.sessions.guest import Guest
from sandboxd.sessions.registry import Registry, check_name, now_ms
from sandboxd.sessions.session import Host, Session, gone
from sandboxd.sessions.settings import Settings
from sandboxd.sessions.spares import Spares
from sandboxd.sessions.store import Store
from sandboxd.version import __version__
from sandboxd.wire import operations as wire
from sandboxd.wire.management import SessionSpec

Info = dict[str, Any]
_NO_EXCHANGE = Exchange()


class Node:
    host: Host
    sessions: Registry
    enforced: dict[str, Any]
    _spares: Spares
    _upkeep: "list[asyncio.Task[None]]"

    def __init__(self, settings: Settings, store: Store, overseers: Sequence[Overseer]) -> None:
        self.settings, self.store, self.overseers = settings, store, list(overseers)
        self.disk = upkeep.Disk(store.folder, settings.disk_reserve)
        self.revoked: set[str] = set()
        self.draining = False
        self.commands: Counter[str] = Counter()
        self._buffers = calls.Buffers()
        self._tasks: set[asyncio.Task[None]] = set()

    @classmethod
    async def open(cls, settings: Settings, store: Store, overseers: Sequence[Overseer] = ()) -> Self:
        """Start on the first backend that really confines a guest under the ceiling."""
        node = cls(settings, store, overseers)
        node.host, node.sessions, node.enforced = await startup.start(settings, store, node.overseen)
        for session in node.sessions:
            node._schedule_expiry(session)
        node._spares = Spares(node.host, node.sessions)
        node._upkeep = [
            asyncio.create_task(node.disk.watch(node.sessions)),
            asyncio.create_task(upkeep.release_idle_guests(node.sessions, settings.idle_seconds)),
        ]
        return node

    async def close(self) -> None:
        self.draining = True
        for task in self._upkeep:
            task.cancel()
        error = GuestLost("the daemon is stopping; the session's files are kept")
        await asyncio.gather(
            *(session.close(error) for session in self.sessions), *self._tasks, return_exceptions=True
        )
        await self._spares.close()
        await self.host.backend.close()
        for overseer in self.overseers:
            await overseer.close()

    # Operations

    async def perform(
        self, caller: Caller, ref: str, request: wire.Operation, exchange: Exchange = _NO_EXCHANGE
    ) -> Any:
        """Narrow, decide, run, record."""
        session = self.sessions.find(caller, ref) or await self.session(caller, ref)
        action = "exec" if request.op == "shell" else request.op
        act = Act(action, caller, session.policy, session.id, session.workspace, request)
        outcome: Any = None
        try:
            scope = session.scope(caller, request.policy)
            act.policy = scope.policy
            self._check(act, request)
            exchange = self._metered(session, request, exchange)
            for overseer in self.overseers:
                await overseer.admit(act)
            with self._counted(caller.subject) if action == "exec" else _UNCOUNTED:
                guest = await session.guest(scope, scope.key(request))
                self.check_token(caller)
                outcome = await Call(guest, act, exchange, self._buffers).run()
        except BaseException as error:
            outcome = describe(error, action) if isinstance(error, OSError) else error
            raise outcome from error.__cause__
        finally:
            for overseer in self.overseers:
                overseer.record(act, outcome)
        return outcome

    @contextlib.asynccontextmanager
    async def overseen(self, act: Act, check: Callable[[], object] = lambda: None) -> AsyncIterator[None]:
        """The same path for an act that is no operation. `check` is the ceiling's say."""
        outcome: BaseException | None = None
        try:
            check()
            for overseer in self.overseers:
                await overseer.admit(act)
            yield
        except BaseException as error:
            outcome = error
            raise
        finally:
            for overseer in self.overseers:
                overseer.record(act, outcome)

    def check_token(self, caller: Caller) -> None:
        if not self.revoked.isdisjoint(caller.lineage):
            raise _revoked()

    def _check(self, act: Act, request: wire.Operation) -> None:
        for needed in request.needs:
            if needed not in act.policy.ops:
                raise ExceedsCeiling(
                    f"ops: {act.action} needs {needed!r}, and the policy allows only {act.policy.ops}",
                    field="ops",
                )
        if isinstance(request, wire.Command):
            calls.timeout_of(request, act.policy.limits)

    def _metered(self, session: Session, request: wire.Operation, exchange: Exchange) -> Exchange:
        if request.needs != ("write",) or session.on_host:
            return exchange
        self.disk.require(
            len(request.content or request.content_base64 or "") if type(request) is wire.Write else 0
        )
        return Exchange(self.disk.metered(exchange.body), exchange.emit) if exchange.body else exchange

    @contextlib.contextmanager
    def _counted(self, subject: str) -> Iterator[None]:
        if self.commands.total() >= self.settings.max_commands:
            raise Busy(f"the node is running its limit of {self.settings.max_commands} commands; wait")
        if self.commands[subject] >= self.settings.max_commands_per_subject:
            raise Busy(
                f"you are running your limit of {self.settings.max_commands_per_subject} commands; wait"
            )
        self.commands[subject] += 1
        try:
            yield
        finally:
            self.commands[subject] -= 1
            if not self.commands[subject]:
                del self.commands[subject]

    # Sessions

    def ceiling_of(self, caller: Caller) -> Policy:
        return intersect(self.host.ceiling.policy, caller.policy)

    def status(self, caller: Caller) -> Info:
        return {
            "version": __version__,
            "backend": self.host.backend.name,
            "enforced": self.enforced,
            "subject": caller.subject,
            "admin": caller.admin,
            "ceiling": self.ceiling_of(caller).to_wire(),
        }

    async def session(self, caller: Caller, ref: str) -> Session:
        """The session that a caller means. The default one is made on first use."""
        if session := self.sessions.find(caller, ref):
            return session
        if ref != DEFAULT or caller.session:
            raise gone(ref)
        # Under the node's ceiling, so that a narrow token that comes first does not narrow it for the rest.
        return await self._add(caller, self.sessions.draft(caller.subject, DEFAULT, Policy(), {}, None))

    async def create(self, caller: Caller, spec: SessionSpec, name: str | None = None) -> tuple[Info, bool]:
        """Returns the session, and whether it is new."""
        if caller.session:
            raise ExceedsCeiling(
                "this token is bound to one session, and cannot make another", field="session"
            )
        if name is not None:
            check_name(name)
        wishes = [spec.policy] if spec.policy else []
        wish = intersect(caller.policy, *wishes)
        if name == DEFAULT and (wishes or spec.ttl_ms):
            self._check_manages(caller, self.host.ceiling.policy, "set up")
        narrow(self.ceiling_of(caller), *wishes)
        wish = Policy() if name == DEFAULT and not wishes else wish
        draft = self.sessions.draft(caller.subject, name, wish, spec.labels or {}, spec.ttl_ms)
        if not (session := self.sessions.find(caller, name) if name else None):
            draft = await self._spares.become(draft)
            try:
                session = await self._add(caller, draft)
            finally:
                if session is not draft and draft.guests:
                    await self._detached(self._spares.discard(draft))
        if session is not draft:
            if wishes and (widening(session.policy, draft.policy) or widening(draft.policy, session.policy)):
                raise AlreadyExists(f"the session {name!r} exists under another policy; narrow or destroy it")
            return self.describe(caller, session), False
        try:
            scope = session.scope(caller)
            await session.guest(scope, scope.key())
        except BaseException:
            if not session.guests:  # else another caller has found it by name, and is using it
                await self._detached(self._destroy(caller, session))
            raise
        return self.describe(caller, session), True

    def listing(self, caller: Caller, labels: dict[str, str]) -> list[Info]:
        visible = (session for session in self.sessions if self.sessions.is_visible(caller, session))
        return [self.describe(caller, s) for s in visible if labels.items() <= s.record.labels.items()]

    async def inspect(self, caller: Caller, ref: str, wish: Policy | None = None) -> Info:
        session = await self.session(caller, ref)
        usage = sum((Counter(guest.cell.usage()) for guest in session.guests.values()), Counter[str]())
        narrowed = {"policy": session.scope(caller, wish).policy.to_wire()} if wish else {}
        return self.describe(caller, session) | narrowed | {"usage": dict(usage)}

    async def update(self, caller: Caller, ref: str, spec: SessionSpec) -> Info:
        session = await self.session(caller, ref)
        record, wishes = session.record, [spec.policy] if spec.policy else []
        act = _act_on(session, "update", caller)

        def check() -> None:
            self._check_manages(caller, session.policy, "change")
            act.policy = session.scope(caller, spec.policy).policy
            session.grants(act.policy)  # a narrowing is for good, so a guest must be able to start under it

        async with self.overseen(act, check):
            record.policy = intersect(Policy.parse(record.policy), *wishes).to_wire()
            record.labels = record.labels if spec.labels is None else spec.labels
            record.expires_ms = now_ms() + spec.ttl_ms if spec.ttl_ms else record.expires_ms
            self._schedule_expiry(session)
            self.store.save(record)
            if wishes:
                await self._detached(session.refresh())
        return self.describe(caller, session)

    async def destroy(self, caller: Caller, ref: str) -> Info:
        if session := self.sessions.find(caller, ref):
            await self._detached(
                self._destroy(caller, session, lambda: self._check_manages(caller, session.policy, "destroy"))
            )
        elif ref != DEFAULT or caller.session:
            raise gone(ref)
        return {}

    def describe(self, caller: Caller, session: Session) -> Info:
        record = session.record
        return {
            "id": session.id,
            "name": record.name,
            "subject": record.subject,
            "workspace": session.workspace,
            "backend": self.host.backend.name,
            "policy": intersect(session.policy, caller.policy).to_wire(),
            "enforced": session.enforced or self.enforced,
            "labels": record.labels,
            "createdUnixMs": record.created_ms,
            "expiresUnixMs": record.expires_ms,
            "guests": sum(not guest.ending for guest in session.guests.values()),
        }

    async def set_ceiling(self, ceiling: Policy) -> None:
        """Live sessions follow at once."""
        self.host.ceiling = Ceiling(ceiling, self.settings)
        await asyncio.gather(*(session.refresh() for session in self.sessions), self._spares.clear())
        self._spares.refill()
        await asyncio.gather(*(guest.guard_anew(reloaded=True) for guest in self._guests()))

    async def revoke(self, tokens: set[str]) -> None:
        """End the calls and processes of these tokens and their descendants."""
        self.revoked |= tokens
        guests = self._guests()
        for guest in guests:
            guest.interrupt(lambda act: not tokens.isdisjoint(act.caller.lineage), _revoked())
        await asyncio.sleep(0)  # so that those calls are over, and a guest with no other can end whole
        await asyncio.gather(*(guest.kill(tokens) for guest in guests))

    def _guests(self) -> list[Guest]:
        return [guest for session in self.sessions for guest in session.guests.values()]

    async def _add(self, caller: Caller, session: Session) -> Session:
        """Make a drafted session exist, unless another has taken its name meanwhile."""
        if self.draining:
            raise Unavailable("the node is stopping, and takes no new sessions")
        name = session.record.name
        async with self.overseen(_act_on(session, "create", caller), self.disk.require):
            if name and (other := self.sessions.find(caller, name)):
                return other
            try:
                self.sessions.add(session)
            except OSError as error:
                raise describe(error, "make the session's folder") from None
        self._schedule_expiry(session)
        return session

    async def _destroy(
        self, caller: Caller, session: Session, check: Callable[[], None] = lambda: None
    ) -> None:
        async with self.overseen(_act_on(session, "destroy", caller), check):
            if self.sessions.remove(session):
                await session.close(gone(session.record.name or session.id))
                self.store.discard(session.id)

    def _check_manages(self, caller: Caller, policy: Policy, verb: str) -> None:
        if key := caller.policy.said and widening(policy, than=self.ceiling_of(caller)):
            raise ExceedsCeiling(
                f"{key}: this token cannot {verb} a session that is wider than itself", field=key
            )

    def _schedule_expiry(self, session: Session) -> None:
        if session.expiry:
            session.expiry.cancel()
        if session.record.expires_ms:
            expiry = Caller(session.record.subject, ("ttl",))
            session.expiry = asyncio.get_running_loop().call_later(
                max(0, session.record.expires_ms - now_ms()) / 1000,
                lambda: self._detached(self._destroy(expiry, session)),
            )

    def _detached(self, work: Coroutine[None, None, None]) -> "asyncio.Future[None]":
        """Work that must finish even if its caller hangs up."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return asyncio.shield(task)


_UNCOUNTED = contextlib.nullcontext()


def _act_on(session: Session, verb: str, caller: Caller) -> Act:
    facts = {"subject": session.record.subject, "name": session.record.name}
    return Act(f"session.{verb}", caller, session.policy, session.id, facts=facts)


def _revoked() -> Unauthorized:
    return Unauthorized("the token was revoked; get a new one")
