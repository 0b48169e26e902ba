"""Hosts in network namespaces, joined by a router in this process that can treat packets badly.

Each host has one TUN device, whose other end is a file here. No packet touches a real interface.
"""

import fcntl
import heapq
import itertools
import os
import random
import select
import socket
import struct
import subprocess
import threading
import time

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_TCP = 6


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Network:
    def __init__(self):
        self.loss = 0.0
        self.delay_s = 0.0
        self.bytes_per_s = 0  # Into each host, behind a queue of one second; 0 for no limit.
        self.cut_off = set()  # Hosts.
        self.dropped = 0
        self._hosts = {}  # Its device, by name.
        self._routes = {}  # A host, by address.
        self._flows, self._silenced = set(), set()
        self._open = True
        self._router = threading.Thread(target=self._route)
        self._router.start()

    def _space(self, host):
        return f"fk{os.getpid()}{host}"

    def add(self, host, address):
        """Returns the words that run a command on the new host."""
        space, device = self._space(host), os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", space.encode(), _TUN_WITHOUT_HEADER))
        _ip("netns", "add", space)
        self._hosts = self._hosts | {host: device}
        _ip("link", "set", space, "netns", space)
        for link in ("lo", space):
            _ip("-n", space, "link", "set", link, "up")
        self.move(host, address)
        return "ip", "netns", "exec", space

    def move(self, host, address):
        space = self._space(host)
        _ip("-n", space, "address", "flush", "dev", space)
        _ip("-n", space, "address", "add", f"{address}/24", "dev", space)
        others = {place: name for place, name in self._routes.items() if name != host}
        self._routes = others | {socket.inet_aton(address): host}

    def silence_connections(self):
        """As a NAT that restarts: open connections hear nothing more, and new ones work."""
        self._silenced = set(self._flows)

    def _route(self):
        draw, order, waiting = random.Random(0), itertools.count(), []
        busy_until = {}
        while self._open:
            hosts = self._hosts
            pause = min(max(waiting[0][0] - time.monotonic(), 0), 0.05) if waiting else 0.05
            ready = select.select(hosts.values(), [], [], pause)[0]
            for source, device in hosts.items():
                packet = os.read(device, 65_536) if device in ready else b""
                if not (packet and packet[0] == 0x45 and packet[9] == _TCP):
                    continue
                flow = frozenset([packet[12:16] + packet[20:22], packet[16:20] + packet[22:24]])
                self._flows.add(flow)
                target = self._routes.get(packet[16:20])
                blocked = flow in self._silenced or {source, target} & self.cut_off
                backlog = max(busy_until.get(target, 0) - time.monotonic(), 0)
                if target is None or blocked or backlog > 1 or draw.random() < self.loss:
                    self.dropped += 1
                else:
                    backlog += len(packet) / self.bytes_per_s if self.bytes_per_s else 0
                    busy_until[target] = time.monotonic() + backlog
                    due = busy_until[target] + self.delay_s * draw.uniform(0.8, 1.2)
                    heapq.heappush(waiting, (due, next(order), hosts[target], packet))
            while waiting and waiting[0][0] <= time.monotonic():
                os.write(*heapq.heappop(waiting)[2:])

    def close(self):
        self._open = False
        self._router.join()
        for host, device in self._hosts.items():
            os.close(device)
            _ip("netns", "delete", self._space(host))
