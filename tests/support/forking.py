"""Forks new processes from a server that has done the slow imports, which take a new interpreter five seconds."""

import ctypes
import json
import multiprocessing
import os
import runpy
import shlex
import socket
import sys
import sysconfig
import tempfile
import threading
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from unittest.mock import patch

_CLONE_FS = 0x200
_TESTS = Path(__file__).parents[1]
# The server outlives the test that starts it, so it must not inherit that test's variables.
_ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_TESTS)])),
    "HF_HUB_OFFLINE": "1",
}
_context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
_starting = threading.Lock()
_server_runs = False


def start_process(target, *args):
    """A process that calls `target`, with the variables that the test session started with."""
    global _server_runs
    with _starting:
        if sys.platform != "win32" and not _server_runs:
            from multiprocessing import forkserver

            _context.set_forkserver_preload(["support.preload"])
            with patch.dict(os.environ, _ENVIRONMENT, clear=True):
                forkserver.ensure_running()
            _server_runs = True
        process = _context.Process(target=target, args=args)
        process.start()
    return process


@contextmanager
def forked_python():
    """The path of a `python` that runs a script, `-m` or `-c` in a fork of the server. A `speed` stands beside it.

    The fork gets the caller's arguments, folder, variables, standard streams and signals, and the caller gets its exit
    status. Its `sys.executable` is this `python`, so the ranks that it launches are forks too. Use the real interpreter
    to test what happens at import or at exit, or who is whose child.
    """
    if sys.platform == "win32":
        yield sys.executable
        return
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        address, python = Path(folder, "socket"), Path(folder, "python")
        client = [sys.executable, "-I", "-S", Path(__file__).with_name("fork_client.py"), address]
        speed = [python, Path(sysconfig.get_path("scripts"), "speed")]
        for path, command in (python, client), (Path(folder, "speed"), speed):
            path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
            path.chmod(0o700)
        listener.bind(str(address))
        listener.listen()
        closed, closing = multiprocessing.Pipe(duplex=False)
        server = threading.Thread(target=_serve, args=(listener, closed, str(python)), daemon=True)
        server.start()
        try:
            yield str(python)
        finally:
            closing.close()
            server.join()


def enter_namespaces(pid):
    """Move the calling thread to the host of hosts.py that `pid` is on, with all threads that it goes on to start."""
    libc, folder = ctypes.CDLL(None, use_errno=True), os.getcwd()
    assert libc.unshare(_CLONE_FS) == 0
    for kind in "net", "uts", "mnt":
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            assert libc.setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())
    os.chdir(folder)


def _serve(listener, closed, python):
    """Starts a fork for each client. It is killed if its client dies or the test ends."""
    forks = {}
    while closed not in (ready := wait([closed, listener, *forks, *(fork.sentinel for fork in forks.values())])):
        for client, fork in list(forks.items()):
            if client in ready or fork.sentinel in ready:
                _end(client, forks.pop(client), kill=fork.sentinel not in ready)
        if listener in ready:
            client, _ = listener.accept()
            streams = [Connection(each) for each in socket.recv_fds(client, 1, 3)[1]]
            with client.makefile("rb") as requests:
                request = json.loads(requests.readline())
            forks[client] = start_process(_run, python, streams, *request)
            for stream in streams:
                stream.close()
            _tell(client, forks[client].pid)
    for client, fork in forks.items():
        _end(client, fork, kill=True)


def _end(client, fork, kill):
    if kill:
        fork.kill()
    fork.join()
    _tell(client, fork.exitcode)
    client.close()


def _tell(client, number):
    with suppress(ConnectionError):
        client.sendall(b"%d\n" % number)


def _run(python, streams, client, arguments, folder, environment):
    import torch
    from lightning.fabric.utilities.rank_zero import _get_rank, rank_zero_only

    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
        stream.close()
    sys.stdin, sys.executable = os.fdopen(0, closefd=False), python
    sys.stdout.reconfigure(line_buffering=False)
    if sys.platform == "linux" and os.readlink(f"/proc/{client}/ns/net") != os.readlink("/proc/self/ns/net"):
        enter_namespaces(client)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    # A new interpreter would have set these three as it started.
    multiprocessing.set_start_method(None, force=True)
    torch.set_num_threads(int(environment.get("OMP_NUM_THREADS", torch.get_num_threads())))
    rank_zero_only.rank = _get_rank() or 0

    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    match arguments:
        case ["-m", module, *rest]:
            sys.argv, sys.path[:0] = [module, *rest], [folder]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv, sys.path[:0] = ["-c", *rest], [""]
            exec(code, {"__name__": "__main__"})
        case [script, *_]:
            sys.argv, sys.path[:0] = arguments, [os.path.dirname(os.path.abspath(script))]
            runpy.run_path(script, run_name="__main__")
