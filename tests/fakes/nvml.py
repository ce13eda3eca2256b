"""Drives the fake NVML library that stands under the real pynvml."""

import ctypes
import subprocess
from pathlib import Path

NOT_SUPPORTED, GPU_IS_LOST, NOT_READY, UNKNOWN = 3, 15, 27, 999
# The period is a little off the one that greenprof expects, so that it has to be learned.
HABITS = {"period": 0.103, "late": 0.015, "batched": 0.05, "read_s": 0.0005, "counter_scale": 1}
# The fake's functions that are not in nvidia-ml-py 11.450.51, NVIDIA's binding for the driver of mid-2020.
NEWER_THAN_2020 = (
    "nvmlDeviceGetComputeRunningProcesses_v3",
    "nvmlDeviceGetGraphicsRunningProcesses_v3",
    "nvmlDeviceGetCurrentClocksEventReasons",
    "nvmlDeviceGetTemperatureV",
    "nvmlDeviceGetC2cModeInfoV",
)


class Card(ctypes.Structure):
    _fields_ = [
        ("watts", ctypes.c_double),
        ("energy_status", ctypes.c_int),
        ("power_status", ctypes.c_int),
        ("is_stuck", ctypes.c_int),
        ("percent", ctypes.c_uint),
        ("used_bytes", ctypes.c_ulonglong),
        ("throttles", ctypes.c_ulonglong),
        ("process", ctypes.c_uint),
        ("hangs", ctypes.c_uint),
        ("second_process", ctypes.c_uint),
        ("percents", ctypes.c_uint * 2),
        ("has_instant_power", ctypes.c_uint),
        ("reads", ctypes.c_uint),
        ("model", ctypes.c_uint),
        ("is_unaveraged", ctypes.c_uint),
        ("desktop_processes", ctypes.c_uint),
        *((name, ctypes.c_double) for name in ("noise", *HABITS, "since", "true_j", "reading_s")),
        *((name, ctypes.c_double * 128) for name in ("counted_j", "drawn_j")),
    ]


def build(compiler, folder, without=()):
    """Compiles the library. It does not export the functions that are named in `without`."""
    path, hidden = Path(folder) / "libfake-nvml.so", [f"-D{name}=hidden_{name}" for name in without]
    source = Path(__file__).with_suffix(".c")
    subprocess.run([compiler, "-shared", "-fPIC", "-pthread", *hidden, "-o", path, source], check=True)
    return path


class FakeNvml:
    def __init__(self, path, clock=None):
        """Without a simulated `clock`, the cards run on the real one."""
        self.library, self._clock = ctypes.CDLL(str(path)), clock
        self.library.advance_card.restype = ctypes.c_double
        now = ctypes.c_double.in_dll(self.library, "simulated_now")
        now.value = 0
        if clock:
            clock.follow(lambda: setattr(now, "value", clock.time))
        self.cards = (Card * 4).in_dll(self.library, "cards")
        self.init_status = ctypes.c_int.in_dll(self.library, "init_status")
        self._count = ctypes.c_int.in_dll(self.library, "card_count")
        self._count.value = self.init_status.value = 0

    def add(self, watts, **settings):
        # Which updates are held back depends on the time, so on the real clock no test could be repeated.
        habits = HABITS if self._clock else HABITS | {"batched": 0}
        self.cards[self._count.value] = Card(watts=watts, **habits | settings)
        self._count.value += 1
        return self.cards[self._count.value - 1]

    def work(self, card, watts, seconds):
        """Draw `watts` for `seconds`."""
        if self._clock is None:  # in C, so that the GIL is free as it is during a real kernel
            self.library.work(ctypes.byref(card), ctypes.c_double(watts), ctypes.c_double(seconds))
            return
        idle_w = card.watts
        self.library.advance_card(ctypes.byref(card), ctypes.c_double(watts))
        self._clock.sleep(seconds)
        self.library.advance_card(ctypes.byref(card), ctypes.c_double(idle_w))

    def work_holding_the_gil(self, card, watts, seconds):
        """Draw `watts` for `seconds` of real time, during which no other Python thread runs."""
        work = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_double, ctypes.c_double)(("work", self.library))
        work(ctypes.byref(card), watts, seconds)

    def millijoules(self, card):
        """Without the cost of a reading."""
        return int(1000 * self.library.advance_card(ctypes.byref(card), ctypes.c_double(-1)))
