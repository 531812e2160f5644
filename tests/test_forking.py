"""Other tests trust the `python` fixture to act as an interpreter."""

import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="there it is the real interpreter")
# Where Composer is installed, the server has imported it, and it handles SIGTERM.
WAITING = (
    "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_DFL); print('ready', flush=True); time.sleep(200)"
)
REPORTING = """
import os, sys
print(__name__, sys.argv[1:], os.getcwd(), os.environ["GREETING"], input())
sys.exit("failed")
"""


@pytest.mark.parametrize(
    "arguments", [["script.py"], ["-u", "-m", "script"], ["-c", REPORTING]], ids=["file", "m", "c"]
)
def test_a_fork_sees_and_gives_what_an_interpreter_does(python, tmp_path, arguments):
    (tmp_path / "script.py").write_text(REPORTING)
    options = {"cwd": tmp_path, "env": os.environ | {"GREETING": "hello"}, "input": b"line", "capture_output": True}
    forked, real = (subprocess.run([each, *arguments, "a b"], **options) for each in (python, sys.executable))
    assert (forked.returncode, forked.stdout, forked.stderr) == (1, real.stdout, b"failed\n")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_signal_ends_the_fork(python, name):
    with subprocess.Popen([python, "-c", WAITING], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(getattr(signal, name))
        # The pipe stays open for as long as the fork lives.
        assert process.communicate(timeout=60)[0] == b""
    assert process.returncode == -getattr(signal, name)
