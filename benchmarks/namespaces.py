"""Two network namespaces joined by a veth pair that can be throttled, and by a delayed path."""

import argparse
import fcntl
import os
import select
import shutil
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from benchmarks.launch import join_group, leave_group

INTERFACE = "link0"
ADDRESSES = ("10.77.0.1", "10.77.0.2")
ROUND_TRIP = 0.05  # seconds, of the delayed path

_FAR_INTERFACE = "far0"
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


@contextmanager
def linked_namespaces() -> Iterator[list[str]]:
    """Yield the two namespaces' names, and remove them afterwards."""
    if sys.platform != "linux" or os.geteuid() != 0 or not all(map(shutil.which, ("ip", "tc"))):
        sys.exit(
            "This benchmark makes network namespaces. It needs Linux, root (try sudo), and the "
            "`ip` and `tc` commands of iproute2."
        )
    names = [f"efficient-{os.getpid()}-{rank}" for rank in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
        ends = [f"{INTERFACE} netns {name}" for name in names]
        _run(f"ip link add {ends[0]} type veth peer name {ends[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            _run(f"ip -n {name} address add {address}/24 dev {INTERFACE}")
            _run(f"ip -n {name} link set {INTERFACE} up")
            _run(f"ip -n {name} link set lo up")
        tunnels = [_open_tunnel(name) for name in names]
        threading.Thread(target=_relay_late, args=tunnels, daemon=True).start()
        yield names


def run_in_both(
    module: str,
    parser: argparse.ArgumentParser,
    measure: Callable[[argparse.Namespace], None],
    ranks_in_each: int = 1,
) -> None:
    """Start ``module`` again as gloo ranks in both namespaces, which each call ``measure``."""
    parser.add_argument("--ranks-in-each", type=int, default=ranks_in_each)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    ranks_in_each = arguments.ranks_in_each
    if arguments.rank is None:
        sys.exit(_run_ranks([sys.executable, "-m", module, *sys.argv[1:]], ranks_in_each))
    join_group(arguments.rank, 2 * ranks_in_each, ADDRESSES[0], 29500, machines=2)
    measure(arguments)
    leave_group()


def route(rank: int, *, delayed: bool) -> None:
    """Choose the path by which the calling process's namespace reaches the other."""
    _run(f"ip route replace {ADDRESSES[1 - rank]} dev {_FAR_INTERFACE if delayed else INTERFACE}")


def throttle(megabits: int | None) -> None:
    """Limit what leaves the calling process's namespace; None lifts the limit."""
    for interface, packet in ((INTERFACE, 66_000), (_FAR_INTERFACE, 3000)):
        replace = f"tc qdisc replace dev {interface} root"
        if megabits is None:
            _run(f"{replace} pfifo limit 10000")
        else:  # a burst of 1 ms, or of the largest packet that the kernel may build
            burst = max(125 * megabits, packet)
            _run(f"{replace} tbf rate {megabits}mbit burst {burst} limit 20m")


def transmitted_bytes(interface: str = INTERFACE) -> int:
    """The kernel's count for an interface of the calling process's namespace."""
    return _counters(interface)[8]


def transmitted_packets() -> int:
    return _counters(INTERFACE)[9]


def _counters(interface: str) -> list[int]:
    for line in Path("/proc/self/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == interface:
            return list(map(int, counters.split()))
    raise LookupError(f"no interface {interface}")


def _run_ranks(command: list[str], ranks_in_each: int) -> int:
    with linked_namespaces() as names:
        ranks = [
            subprocess.Popen(
                ["ip", "netns", "exec", names[rank // ranks_in_each], *command, f"--rank={rank}"],
                env=os.environ | {"GLOO_SOCKET_IFNAME": INTERFACE},
            )
            for rank in range(2 * ranks_in_each)
        ]
        try:
            return next(filter(None, (process.wait() for process in ranks)), 0)
        finally:
            for process in ranks:
                process.kill()


def _open_tunnel(namespace: str) -> int:
    """An interface in the namespace whose packets this process reads and writes."""
    tunnel, name = os.open("/dev/net/tun", os.O_RDWR), f"far{os.getpid()}"
    fcntl.ioctl(tunnel, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
    _run(f"ip link set {name} netns {namespace}")
    _run(f"ip -n {namespace} link set {name} name {_FAR_INTERFACE} txqueuelen 10000 up")
    return tunnel


def _relay_late(*tunnels: int) -> None:
    """Pass each packet on half a round trip later. Many kernels are built without netem."""
    waiting: deque[tuple[float, int, bytes]] = deque()
    with suppress(OSError):  # the namespaces are gone
        while True:
            pause = max(waiting[0][0] - time.monotonic(), 0) if waiting else None
            for tunnel in select.select(tunnels, [], [], pause)[0]:
                due, other = time.monotonic() + ROUND_TRIP / 2, tunnels[tunnel == tunnels[0]]
                waiting.append((due, other, os.read(tunnel, 1 << 16)))
            while waiting and waiting[0][0] <= time.monotonic():
                os.write(*waiting.popleft()[1:])


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)
