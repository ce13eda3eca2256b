"""Drives the fake of Windows' libraries that stands under greenprof's real ctypes calls."""

import ctypes
import math
import subprocess
from pathlib import Path

ACCESS_DENIED, GEN_FAILURE, DEVICE_REMOVED = 5, 31, 1617


class Measurement(ctypes.Structure):
    _fields_ = [("picowatt_hours", ctypes.c_uint64), ("time_100ns", ctypes.c_uint64)]


class Meter(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int) for name in ("version", "unit", "channel_count", "is_gone")),
        *((name, ctypes.c_int) for name in ("open_error", "request_error")),
        *((name, ctypes.c_int) for name in ("name_padding", "metadata_cut", "measurement_cut")),
        ("claimed_size", ctypes.c_uint32),
        ("names", ctypes.c_char * 40 * 8),
        ("measurements", Measurement * 8),
    ]


def build(compiler, folder):
    path = Path(folder) / "libfake-emi.so"
    subprocess.run([compiler, "-shared", "-fPIC", "-o", path, Path(__file__).with_suffix(".c")], check=True)
    return path


class FakeWindows:
    def __init__(self, path, clock):
        self._path, self._clock = str(path), clock
        library = ctypes.CDLL(self._path)
        self._meters = (Meter * 80).in_dll(library, "meters")
        for name in ("meter_count", "list_status", "arrivals", "open_handles", "opens"):
            setattr(self, name, ctypes.c_int.in_dll(library, name))
            getattr(self, name).value = 0

    def load(self, name, use_last_error=False):
        """Stands for `ctypes.WinDLL`."""
        assert name in ("cfgmgr32", "kernel32")
        return ctypes.CDLL(self._path, use_errno=use_last_error)

    def add(self, watts_by_channel, *, period_s=0.001, version=2, **settings):
        """A meter whose counters have run since time 0, and show what was drawn up to their last update."""
        self._meters[self.meter_count.value] = Meter(version=version, channel_count=len(watts_by_channel), **settings)
        meter = self._meters[self.meter_count.value]
        self.meter_count.value += 1
        for index, name in enumerate(watts_by_channel):
            meter.names[index].value = name.encode()

        def update():
            updated_at = math.floor(self._clock.time / period_s) * period_s
            for index, watts in enumerate(watts_by_channel.values()):
                watt_hours = watts * updated_at / 3600
                meter.measurements[index] = Measurement(round(watt_hours * 1e12), round(updated_at * 1e7))

        self._clock.follow(update)
        return meter
