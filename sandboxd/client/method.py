"""How a method is written once for both clients: it returns a `Call`, which each runs in its own way."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar, overload

from sandboxd.client.transport import AsyncTransport, Request, Transport

P = ParamSpec("P")
T = TypeVar("T")


class Call(NamedTuple, Generic[T]):
    request: Request
    decode: Callable[[Any], T]


class Blocking:
    transport: Transport

    def run(self, call: Call[T]) -> T:
        return call.decode(self.transport.call(call.request))


class Awaiting:
    transport: AsyncTransport

    async def run(self, call: Call[T]) -> T:
        return call.decode(await self.transport.call(call.request))


class method(Generic[P, T]):
    """Gives a plain method on a `Blocking` object, and a coroutine on an `Awaiting` one."""

    def __init__(self, plan: Callable[Concatenate[Any, P], Call[T]]) -> None:
        self._function = functools.wraps(plan)(
            lambda owner, *args, **named: owner.run(plan(owner, *args, **named))
        )

    @overload
    def __get__(self, owner: Blocking, kind: type) -> Callable[P, T]: ...

    @overload
    def __get__(self, owner: Awaiting, kind: type) -> Callable[P, Coroutine[Any, Any, T]]: ...

    def __get__(self, owner: object, kind: type) -> Any:
        return self._function.__get__(owner, kind)
