"""Two hosts on this machine: each has its own network, name, /dev/shm and local folder, and one link joins them.

The namespaces have no names, so they go with their last process, however a test ends.
"""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import psutil
import pytest

from support.forking import enter_namespaces
from support.ranks import outcomes_on_ranks

ADDRESSES = {"host-a": "10.213.0.1", "host-b": "10.213.0.2"}
_UNSHARE = ["unshare", "--net", "--uts", "--mount"]
_SET_UP = """set -e
hostname "$1"
mount --bind "$2" /etc/hosts
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs tmpfs "$3"
ip link set lo up
echo ready
exec cat
"""


class Host:
    """`local` is one path on both hosts, but another folder on each."""

    def __init__(self, name, pid, shared, local):
        self.name, self.address, self.pid, self.shared, self.local = name, ADDRESSES[name], pid, shared, local
        self.entering = ["nsenter", f"--target={pid}", "--net", "--uts", "--mount"]
        self._network = os.readlink(f"/proc/{pid}/ns/net")

    def call(self, *command):
        subprocess.run([*self.entering, *command], check=True)

    def start(self, *command, **environment):
        """In the shared folder, with the output in a file."""
        log = self.shared.with_name(f"{self.name}-{time.monotonic_ns()}.log")
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
        environment = {name: str(value) for name, value in environment.items() if value is not None}
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        with log.open("wb") as file:
            process = subprocess.Popen(
                [*self.entering, "env", f"--chdir={self.shared}", *map(str, command)],
                env=environment | {"PYTHONPATH": os.pathsep.join(paths)},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        return Job(process, log)

    def enter(self):
        enter_namespaces(self.pid)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(OSError):
                if process.pid != self.pid and os.readlink(f"/proc/{process.pid}/ns/net") == self._network:
                    found.append(process)
        return found

    def files_in(self, folder):
        return sorted(os.listdir(f"/proc/{self.pid}/root{folder}"))

    def unplug(self):
        """Packets vanish both ways, and neither end of a connection is told."""
        self.call("ip", "link", "set", "cable", "down")

    def end_processes(self):
        while processes := self.processes():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.05)


class Job:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait(self, timeout=240):
        try:
            return self.process.wait(timeout)
        finally:
            print(f"== {self._log.name}\n{self.output}")


@cache
def _can_be_made():
    if sys.platform != "linux" or not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    probe = "mount -t tmpfs tmpfs /dev/shm && ip link add name one type veth peer name other"
    return subprocess.run([*_UNSHARE, "sh", "-c", probe], capture_output=True).returncode == 0


@contextmanager
def two_hosts(folder):
    if not _can_be_made():
        pytest.skip("needs root on Linux, with unshare, nsenter and ip")
    shared, local, hosts = folder / "shared", folder / "local", []
    shared.mkdir()
    local.mkdir()
    with ExitStack() as stack:
        for name in ADDRESSES:
            # As Debian and Ubuntu write it: a host's own name stands for a loopback address.
            table = {"localhost": "127.0.0.1"} | ADDRESSES | {name: "127.0.1.1"}
            (names := folder / f"{name}.hosts").write_text("".join(f"{ip} {each}\n" for each, ip in table.items()))
            command = [*_UNSHARE, "sh", "-c", _SET_UP, "sh", name, names, local]
            holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert holder.stdout.readline() == b"ready\n"
            hosts.append(Host(name, holder.pid, shared, local))
            stack.callback(hosts[-1].end_processes)
        hosts[0].call(*f"ip link add name cable type veth peer name cable netns {hosts[1].pid}".split())
        for host in hosts:
            # A second network, as Docker adds, that leads nowhere.
            host.call("sh", "-c", f"""set -e
                ip link add name bridge type veth peer name port
                ip address add 172.31.255.1/24 dev bridge
                ip address add {host.address}/24 dev cable
                for each in bridge port cable; do ip link set dev $each up; done""")  # fmt: skip
        yield hosts


def outcomes_on_hosts(hosts, ranks_each, function, timeout=120):
    """As `outcomes_on_ranks`, with the variables that torchrun sets and no process group yet."""
    world = len(hosts) * ranks_each

    def main(rank):
        node, local = divmod(rank, ranks_each)
        hosts[node].enter()
        numbers = {"RANK": rank, "LOCAL_RANK": local, "GROUP_RANK": node, "LOCAL_WORLD_SIZE": ranks_each}
        os.environ.update({name: str(value) for name, value in (numbers | {"WORLD_SIZE": world}).items()})
        os.environ.update(MASTER_ADDR=hosts[0].name, MASTER_PORT="29500", TORCHELASTIC_RUN_ID="", OMP_NUM_THREADS="1")
        return function()

    with ThreadPoolExecutor(world) as pool:
        return list(pool.map(lambda rank: outcomes_on_ranks(1, partial(main, rank), timeout)[0], range(world)))


def on_hosts(hosts, ranks_each, function):
    outcomes = outcomes_on_hosts(hosts, ranks_each, function)
    assert all(ok for ok, _ in outcomes), "\n".join(value for ok, value in outcomes if not ok)
    return [value for _, value in outcomes]
