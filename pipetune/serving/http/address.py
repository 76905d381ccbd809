"""Where the server listens, and the key that guards it."""

from __future__ import annotations

import errno
import ipaddress
import os
import re
import socket
from typing import Any, NamedTuple

from pipetune.options.serving import API_KEY_VARIABLE, ServeOptions
from pipetune.utilities.errors import UserError

_BACKLOG = 2048


class Address(NamedTuple):
    """A resolved host and port, as `socket.bind` takes them."""

    family: socket.AddressFamily
    place: tuple[Any, ...]


def api_key_of(options: ServeOptions) -> str | None:
    """Returns the key, if there is one. An empty one is an error, since it is usually a variable that was not set."""
    key = options.api_key
    source = "--api-key"
    if key is None:
        key = os.environ.get(API_KEY_VARIABLE)
        source = API_KEY_VARIABLE
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise UserError(
            f"{source} is empty, or has a space or a character beyond ASCII. Give a key such as "
            "`openssl rand -hex 32` prints, or leave it unset."
        )
    return key


def permitted_address(options: ServeOptions) -> Address:
    """Returns the address to listen on. One that other machines can reach needs a key or an explicit flag."""
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UserError(
            f"--host '{options.host}' is not an address. Give 127.0.0.1 for this machine alone, or 0.0.0.0 for all."
        ) from None
    addresses = [Address(family, place) for family, _, _, _, place in found]
    address = min(addresses, key=lambda each: each.family != socket.AF_INET)  # `localhost` may also be ::1
    is_guarded = api_key_of(options) is not None
    if not (ipaddress.ip_address(address.place[0]).is_loopback or is_guarded or options.allow_unauthenticated):
        raise UserError(
            f"--host {options.host} would let anyone who can reach this machine use the model. Set a key with "
            f"--api-key or {API_KEY_VARIABLE}, or add --allow-unauthenticated if something else guards the port."
        )
    return address


def listen(address: Address) -> socket.socket:
    """Returns a listening socket."""
    host, port = address.place[:2]
    try:
        listener = socket.create_server(address.place, family=address.family, backlog=_BACKLOG)
    except OSError as error:
        fix = "Give --host an address of this machine" if error.errno == errno.EADDRNOTAVAIL else "Give another --port"
        raise UserError(f"Cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}. {fix}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a reply's body would wait 40 ms for its head
    return listener


def url_of(host: str, port: int) -> str:
    """Returns the URL at which this machine reaches a server that listens there."""
    address = ipaddress.ip_address(host)
    if address.version == 6:
        return f"http://[{'::1' if address.is_unspecified else host}]:{port}"
    return f"http://{'127.0.0.1' if address.is_unspecified else host}:{port}"
