"""Asks the CUDA driver how it numbers the GPUs, which is not NVML's way where they are of different kinds.

It is asked in a process of its own. Starting CUDA in this one would break the user's later forks, and would make
CUDA ignore their later changes to CUDA_VISIBLE_DEVICES.
"""

import functools
import os
import subprocess
import sys

_TIMEOUT_S = 20
_PROGRAM = """
import ctypes, sys, uuid
cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", cuda.cuDeviceGetUuid)  # the newer one tells MIG slices apart
count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
assert cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for index in range(count.value):
    assert cuda.cuDeviceGet(ctypes.byref(device), index) == get_uuid(raw, device) == 0
    print(uuid.UUID(bytes=raw.raw))
"""


def visible_uuids() -> tuple[str, ...]:
    """Gives the UUIDs of the visible devices in CUDA's order, or none if the driver cannot be asked."""
    return _ask_driver(os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER"))


@functools.cache
def _ask_driver(*settings: str | None) -> tuple[str, ...]:
    """Asks once for each value of `settings`, which the other process inherits."""
    if getattr(sys, "frozen", False):  # the executable is then the user's application
        return ()
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM]
    try:
        printed = subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True, timeout=_TIMEOUT_S
        )
        return tuple(printed.split())
    except Exception:
        return ()
