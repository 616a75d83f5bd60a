"""Runs Python in a process of its own."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
HANG_SECONDS = 300  # only ends a test that would otherwise never end
# A child has the settings that users have, and compiles our modules only if no earlier one has.
UNSET = "TILEWISE_NUM_THREADS", "TILEWISE_VERBOSE", "OMP_WAIT_POLICY", "PYTHONDONTWRITEBYTECODE"


@contextlib.contextmanager
def started(*args, cwd=None, **variables):
    """A running interpreter that imports this checkout. It and its descendants end with the block."""
    inherited = {name: value for name, value in os.environ.items() if name not in UNSET}
    path = os.pathsep.join(filter(None, [str(ROOT), inherited.get("PYTHONPATH")]))
    with subprocess.Popen(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env=inherited | {name: str(value) for name, value in ({"PYTHONPATH": path} | variables).items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()


def finished(process, status=0):
    """What it wrote to stdout and to stderr, once it has ended with `status`."""
    out, err = process.communicate(timeout=HANG_SECONDS)
    assert process.returncode == status, f"exit status {process.returncode}\n{out}\n{err}"
    return out, err


def python(*args, status=0, **options):
    with started(*args, **options) as process:
        return finished(process, status)


def script(*parts):
    return "\n".join(map(textwrap.dedent, parts))
