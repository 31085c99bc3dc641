"""Which addresses a destination may be dialled at. Pure, given a resolver."""

import ipaddress
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from sandboxd.errors import Denied
from sandboxd.policy import hosts
from sandboxd.policy.hosts import Address

Resolver = Callable[[str], Awaitable[list[str]]]


class Destination(NamedTuple):
    host: str | Address
    port: int

    def __str__(self) -> str:
        return hosts.join_port(self.host, self.port)

    @classmethod
    def parse(cls, authority: str, default_port: int) -> "Destination":
        host, port = hosts.split_port(authority)
        return cls(hosts.parse_host(host), port or default_port)


class AllowList:
    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = [hosts.parse_entry(entry) for entry in entries]

    def check(self, to: Destination) -> None:
        """Refuse a destination by its name, so that an unlisted one is never even resolved."""
        if not self.holds(to, []):
            plain = isinstance(to.host, str) and to.port in hosts.WEB_PORTS
            raise Denied(f"{to} is not an allowed host; allow it with --allow {to.host if plain else to}")

    def holds(self, to: Destination, vetted: list[Address]) -> bool:
        """Whether a destination is listed, and its addresses, vetted under a wider list, still pass."""
        listed = any(entry.matches(*to) for entry in self._entries)
        return listed and all(self._permits(address, to.port, lambda _: False) for address in vetted)

    def _permits(self, address: Address, port: int, is_own: Callable[[Address], bool]) -> bool:
        explicit = any(entry.reaches(address, port) for entry in self._entries)
        return explicit or (hosts.is_public(address) and not is_own(address))

    async def vet(
        self, to: Destination, resolve: Resolver, is_own: Callable[[Address], bool]
    ) -> list[Address]:
        """The addresses to dial. They are used as they are, so a second answer from DNS changes nothing."""
        self.check(to)
        found = (
            [to.host] if not isinstance(to.host, str) else [_address(text) for text in await resolve(to.host)]
        )
        if vetted := [address for address in found if self._permits(address, to.port, is_own)]:
            return vetted
        raise Denied(
            f"{to} leads to an address that is not public; "
            f"allow that with --allow {hosts.join_port(found[0], to.port)}"
        )


def _address(text: str) -> Address:
    address = ipaddress.ip_address(text.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address
