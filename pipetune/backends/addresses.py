"""Where a worker listens: on the address that the cluster names for it, and on no other."""

from __future__ import annotations

import ipaddress
import socket
from typing import Sequence

from pipetune.utilities.errors import UserError

_TF_CONFIG_FIX = "In this worker's TF_CONFIG, give as its own entry the IP address at which the others reach it"

_LAST_PORT = 65535


def split_address(address: str) -> tuple[str, int]:
    """Returns the host and the port of `host:port` or `[IPv6 address]:port`."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) <= _LAST_PORT):
        raise UserError(f"The worker's address '{address}' is not a host and a port. Write it as in host0:2222.")
    return host.strip("[]"), int(port)


def joined_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _ip_addresses(host: str) -> list[str]:
    try:
        return [str(found[-1][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def _is_loopback(ip_address: str) -> bool:
    return ipaddress.ip_address(ip_address.partition("%")[0]).is_loopback


def _is_this_machines(ip_address: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in ip_address else socket.AF_INET) as probe:
            probe.bind((ip_address, 0))
    except OSError:
        return False
    return True


def _is_elsewhere(address: str) -> bool:
    found = _ip_addresses(split_address(address)[0])
    return bool(found) and not any(map(_is_this_machines, found))


def listening_address(
    own_address: str, everyones: Sequence[str], fix: str = _TF_CONFIG_FIX, *, has_other_machines: bool = False
) -> tuple[str, int]:
    """Returns the IP address and the port that `own_address` stands for on this machine.

    `has_other_machines` is for a cluster whose addresses are not all known.
    """
    host, port = split_address(own_address)
    usable = [found for found in _ip_addresses(host) if _is_this_machines(found)]
    if not usable:
        raise UserError(f"This worker cannot listen on {own_address}, which is not an address of this machine. {fix}.")
    # IPv4 is preferred, as more machines can reach it. /etc/hosts often gives a machine's name a loopback address too.
    best = min(usable, key=lambda found: (_is_loopback(found), ":" in found))
    if _is_loopback(best) and (has_other_machines or any(map(_is_elsewhere, everyones))):
        raise UserError(f"On this machine {host} is {best}, which workers on other machines cannot reach. {fix}.")
    return best, port
