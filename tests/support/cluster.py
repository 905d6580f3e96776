"""Real Ray nodes, each a small container with no route outside.

A node has its own network, processes, host name and /dev/shm, where Ray keeps its files. Nothing
is created or changed outside the containers, and they end with the process that made them.
"""

import ctypes
import functools
import importlib.util
import secrets
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from llmkit.util.children import child_environment
from tests.support import servers
from tests.support.optional import skip_unless_required

RAY = ["--distributed-executor-backend", "ray"]
SMALL = ["--max-model-len", 512, "--num-gpu-blocks-override", 256]
_PORT = 6379
_CLONE_NEWNET = 0x40000000
_UNSHARE = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]


@functools.cache
def _why_unavailable():
    """Return the reason why cluster tests cannot run here, or None if they can."""
    if not importlib.util.find_spec("ray"):
        return "Ray is not installed"
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        return f"{missing[0]} is not installed"
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        return "only root on Linux may make namespaces"
    return None


def require_cluster():
    if reason := _why_unavailable():
        skip_unless_required(f"{reason}: run make test-cluster as root")


class Machine:
    """A set of Linux namespaces that acts as a separate machine."""

    def __init__(self, name, address="127.0.0.1"):
        self.name, self.address = name, address
        self.environment = child_environment() | {
            "RAY_TMPDIR": "/dev/shm",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ADDRESS": "",
            "RAY_worker_niceness": "0",  # or other tests would starve the workers
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
        setup = f"mount -t tmpfs tmpfs /dev/shm && ip link set lo up && hostname {name}"
        # The shell is the first process inside. It lasts until this one's pipe closes.
        self._unshare = subprocess.Popen(
            [*_UNSHARE, "sh", "-c", f"{setup} && echo up && cat; exit"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert (output := self._unshare.stdout.readline()) == b"up\n", output
        (self.init_process,) = psutil.Process(self._unshare.pid).children()
        self.prefix = [
            "nsenter",
            f"--target={self.init_process.pid}",
            "--net",
            "--uts",
            "--pid",
            "--mount",
        ]

    def run(self, *command):
        done = subprocess.run(
            [*self.prefix, *map(str, command)],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def processes(self, pattern=""):
        """Return the machine's processes whose command line contains `pattern`."""
        own, found = _namespace(self.init_process.pid), []
        for process in psutil.process_iter(["cmdline"]):
            if pattern in " ".join(process.info["cmdline"] or []):
                found += [process] if own and _namespace(process.pid) == own else []
        return [process for process in found if not servers.has_ended(process)]

    def workers(self):
        return servers.forked_workers(self.processes())

    def process(self, inner_pid):
        (found,) = (p for p in self.processes() if _inner_pid(p) == inner_pid)
        return found

    def kill(self):
        """Kill the machine's first process, which makes the kernel kill all of its others."""
        if self._unshare.poll() is None:
            self.init_process.kill()
        with self._unshare:
            pass

    close = kill

    def listening(self):
        """Return the addresses on which the machine's processes listen for TCP connections."""
        rows = self.run("ss", "--listening", "--tcp", "--numeric", "--no-header").splitlines()
        hosts = (row.split()[3].rpartition(":")[0] for row in rows)
        return {host.strip("[]").removeprefix("::ffff:") for host in hosts}

    @contextmanager
    def network(self):
        """This thread, and those that it starts, use the machine's network."""
        with Path("/proc/thread-self/ns/net").open() as own:
            with Path(f"/proc/{self.init_process.pid}/ns/net").open() as inner:
                _set_network(inner)
            try:
                yield
            finally:
                _set_network(own)

    @contextmanager
    def launch(self, model, *flags, start=servers.launch):
        """Start a server with the Ray backend. `server.main` is its process, a child of nsenter."""
        command = [*self.prefix, *servers.LLMKIT]
        with (
            self.network(),
            start(model, *RAY, *flags, command=command, env=self.environment) as server,
        ):
            outer = psutil.Process(server.process.pid)
            (server.main,) = servers.wait_until(outer.children, "the server's process")
            try:
                yield server
            finally:
                if not servers.has_ended(server.main):
                    server.main.terminate()
                server.process.wait(60)

    def serve(self, model, *flags):
        return self.launch(model, *flags, start=servers.serve)


class Cluster(ExitStack):
    """Ray nodes with one CPU each, and so room for one rank. The head has the network bridge."""

    def __init__(self):
        require_cluster()
        super().__init__()
        self.nodes, self.token = [], secrets.token_hex()

    @property
    def head(self):
        return self.nodes[0]

    @property
    def flags(self):
        return ["--ray-address", f"{self.head.address}:{_PORT}"]

    def add_machine(self):
        number = len(self.nodes) + 1
        self.nodes.append(node := Machine(f"node{number}", f"10.77.0.{number}"))
        self.callback(node.kill)
        node.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token}
        if node is self.head:
            script = "ip link add name eth0 type bridge"
        else:
            peer = f"peer name eth0 netns {node.init_process.pid}"
            make = f"ip link add name {node.name} up master eth0 type veth {peer}"
            # Only the head's network is entered, since the pid is one of this process's.
            subprocess.run([*self.head.prefix[:3], *make.split()], check=True)
            script = "true"
        node.run("sh", "-c", f"{script} && ip addr add {node.address}/24 dev eth0")
        node.run("ip", "link", "set", "eth0", "up")
        return node

    def start_ray(self, node):
        head = ["--head", f"--port={_PORT}", "--include-dashboard=false", "--no-monitor"]
        role = head if node is self.head else [f"--address={self.head.address}:{_PORT}"]
        own = [f"--node-ip-address={node.address}", "--num-cpus=1"]
        small = [f"--object-store-memory={80 * 2**20}", "--disable-usage-stats"]
        small.append("--include-log-monitor=false")
        # With its port taken the dashboard's process does not start. It would query outside hosts.
        with node.network(), socket.create_server(("127.0.0.1", 0)) as taken:
            own += ["--dashboard-host=127.0.0.1", f"--dashboard-port={taken.getsockname()[1]}"]
            node.run(sys.executable, "-m", "ray.scripts.scripts", "start", *role, *own, *small)
        assert not node.processes("dashboard.py")
        return node

    def grow(self, count, environment=None):
        """Add `count` machines, and start Ray on them."""
        machines = [self.add_machine() for _ in range(count)]
        for machine in machines:
            machine.environment |= environment or {}
        with ThreadPoolExecutor() as pool:  # a node waits for its head
            return list(pool.map(self.start_ray, machines))

    def cut(self, node):
        """Drop all of the node's packets, without notifying either end."""
        self.head.run("ip", "link", "set", node.name, "nomaster")

    def reconnect(self, node):
        self.head.run("ip", "link", "set", node.name, "master", "eth0")


def _set_network(file):
    assert ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET) == 0


def _namespace(pid):
    try:
        return Path(f"/proc/{pid}/ns/pid").readlink()
    except OSError:
        return None


def _inner_pid(process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[-1]) for line in lines if line.startswith("NSpid"))
