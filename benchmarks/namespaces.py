"""Two network namespaces joined by a veth pair that can be throttled."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

INTERFACE = "link0"
ADDRESSES = ("10.77.0.1", "10.77.0.2")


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
        yield names


def throttle(megabits: int | None) -> None:
    """Limit what leaves the calling process's namespace; None lifts the limit."""
    replace = f"tc qdisc replace dev {INTERFACE} root"
    if megabits is None:
        _run(f"{replace} pfifo limit 10000")
    else:  # a burst of 1 ms, or of the one 64 kB packet that the kernel may build
        burst = max(125 * megabits, 66_000)
        _run(f"{replace} tbf rate {megabits}mbit burst {burst} limit 20m")


def transmitted_bytes(interface: str = INTERFACE) -> int:
    """The kernel's count for an interface of the calling process's namespace."""
    for line in Path("/proc/self/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == interface:
            return int(counters.split()[8])
    raise LookupError(f"no interface {interface}")


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)
