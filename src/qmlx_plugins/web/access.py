"""Restricts the routes to loopback, since a host may listen on every interface."""

import ipaddress
import re

_HOST = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:]+))(?::\d+)?")


def is_local_request(host_header: str | None, peer: str | None) -> bool:
    """Return whether `peer` and `host_header` are both loopback. The latter stops DNS rebinding."""
    match = _HOST.fullmatch(host_header or "")
    name = (match["ipv6"] or match["name"]).lower() if match else ""
    return _is_loopback(peer or "") and (name == "localhost" or _is_loopback(name))


def _is_loopback(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
