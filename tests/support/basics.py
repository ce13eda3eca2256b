import base64
import gzip
import io
import mmap
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
import zipfile
from pathlib import Path

import pytest

import greenprof as gp
from greenprof._util import clocks

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests/data/released"
MIB = 1 << 20
HOSTILE = "</script><b>x</b> | $a$ *y* `z`"

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def program(*names):
    """The path of a program that a test needs. CI installs them all, so there it may not be missing."""
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")


def run_python(source, *, cwd=None):
    """What a script prints in a fresh interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def unpacked(text):
    """With all that is compressed in it spelt out."""
    inner = [gzip.decompress(base64.b64decode(one)).decode() for one in re.findall(r"H4sI[\w+/=]+", text)]
    for one in re.findall(r"application/zip;base64,([\w+/=]+)", text):
        with zipfile.ZipFile(io.BytesIO(base64.b64decode(one))) as archive:
            inner += [archive.read(name).decode("latin-1") for name in archive.namelist()]
    return "\n".join([re.sub(r"H4sI[\w+/=]+", "", text), *inner])


def spin(cpu_s):
    end = time.thread_time() + cpu_s
    while time.thread_time() < end:
        pass


def by_layer(result):
    return result.layers.set_index("layer")


def by_domain(result):
    return result.energy.set_index("domain")


def powers(result):
    """The power of each domain that is in the total."""
    return by_domain(result).power_w[by_domain(result).counted].to_dict()


def sleep_profiled(seconds):
    with gp.profile() as run:
        clocks.current.sleep(seconds)
    return run


def spike(size):
    """Touch `size` bytes, and give them straight back."""
    with mmap.mmap(-1, size) as block:
        block[::4096] = bytes(size // 4096)


def fresh_pages(size):
    """Resident memory that is new to the process. The allocator might serve `bytes` from what earlier tests freed."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    for start in range(0, size, mmap.PAGESIZE):
        pages[start] = 1
    return pages
