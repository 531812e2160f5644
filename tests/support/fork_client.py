"""Stands in for `python` while a fork does its work: fork_client.py SOCKET ARGUMENTS. See forking.py."""

import contextlib
import json
import os
import signal
import socket
import sys


def main(address, *arguments):
    # Launchers pass -u. A fork can take no other option of the interpreter's.
    arguments = arguments[arguments[0] == "-u" :]
    if arguments[0].startswith("-") and arguments[0] not in ("-m", "-c"):
        os.execv(sys.executable, [sys.executable, *arguments])
    with socket.socket(socket.AF_UNIX) as server, server.makefile("rb") as answers:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([os.getpid(), arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")
        fork = int(answers.readline())

        def forward(number, _):
            with contextlib.suppress(ProcessLookupError):
                os.kill(fork, number)

        for number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR1:
            signal.signal(number, forward)
        status = int(answers.readline())
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
