"""Finds the address at which other hosts reach this one."""

import ipaddress
import itertools
import socket
from collections.abc import Iterable
from contextlib import suppress

import psutil


def address_towards(hosts: Iterable[str]) -> str:
    """This host's address on the way to the others, or else the one that its name has."""
    found = []
    for host in (*hosts, socket.gethostname()):
        for family in (socket.AF_INET, socket.AF_INET6):
            # Connecting a datagram socket only looks up the route.
            with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((host, 1))
                found.append(probe.getsockname()[0])
                break
        if found and not ipaddress.ip_address(found[-1]).is_loopback:
            break
    interfaces = itertools.chain(*psutil.net_if_addrs().values())
    found += [each.address for each in interfaces if each.family == socket.AF_INET]
    return str(next((a for a in found if not ipaddress.ip_address(a).is_loopback), "127.0.0.1"))
