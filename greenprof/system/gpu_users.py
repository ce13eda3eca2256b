"""Who else is on a GPU, and how much of its use is this process's."""

import enum
import os
import sys
import time
from collections import Counter

import psutil

from greenprof.system import nvidia
from greenprof.torch_utils import devices

_SANDBOX_ID = 1  # some sandboxes give this for the process that asks
_NOTABLE_PERCENT = 10  # of the GPU's time. A desktop program that uses less is no neighbour worth a warning.


class _Presence(enum.IntEnum):
    """Whether this process is on a GPU. In a container, NVML may list it under the id that it has on the host."""

    ABSENT = 0
    UNKNOWN = 1
    DISGUISED = 2  # it is there, under one of the ids that it does not know
    LISTED = 3


def _presence_among(strangers: set[int], has_context: bool | None) -> _Presence:
    if _SANDBOX_ID in strangers or (has_context and strangers):
        return _Presence.DISGUISED
    return _Presence.UNKNOWN if has_context or not all(map(psutil.pid_exists, strangers)) else _Presence.ABSENT


def _is_windows() -> bool:
    return sys.platform == "win32"


class GpuUsers:
    """Follows the processes on one GPU over a window. Child processes count as this one."""

    def __init__(self, gpu: nvidia.Gpu) -> None:
        self.others: int | None = None
        self._gpu = gpu
        self._is_ours = {os.getpid(): True}
        self._presence = _Presence.ABSENT  # the strongest sign of this process so far
        self._is_up_to_date = False  # the latest reading worked
        self._percents = Counter[bool]()  # summed over NVML's samples, by whether they are this process's
        self._busy_ids: set[int] = set()
        self._seen_until_us = int(time.time() * 1e6)

    def read(self) -> None:
        self._is_up_to_date = False
        ids = set(self._gpu.process_ids())
        strangers = {pid for pid in ids if not self._belongs_to_us(pid)}
        has_context = self._has_context()
        presence = _Presence.LISTED if strangers != ids else _presence_among(strangers, has_context)
        if strangers:
            self._read_use()
        if _is_windows():  # it lists every program that has a window
            strangers -= set(self._gpu.process_ids("Graphics")) - self._busy_ids
        may_be_one_of_them = presence is _Presence.DISGUISED or (presence is _Presence.UNKNOWN and has_context is None)
        others = max(0, len(strangers) - may_be_one_of_them)
        if others or not (strangers and presence is _Presence.UNKNOWN):  # or else there may be one, or none
            self.others = max(self.others or 0, others)
        self._presence, self._is_up_to_date = max(self._presence, presence), True

    def share(self, busy_percent: float | None) -> float | None:
        """Gives this process's part of the GPU's use, or None where NVML does not show it."""
        if not self._is_up_to_date or self._presence is _Presence.UNKNOWN:
            return None
        if self._percents[True] or (self._percents[False] and self.others and self._presence is _Presence.LISTED):
            return self._percents[True] / self._percents.total()
        if self._presence is _Presence.ABSENT:
            return 0.0 if self.others or busy_percent == 0 else None  # a busy GPU with no process on it hides them
        return None if self.others else 1.0

    def _belongs_to_us(self, process_id: int) -> bool:
        if process_id not in self._is_ours:
            try:
                self._is_ours[process_id] = any(one.pid == os.getpid() for one in psutil.Process(process_id).parents())
            except (psutil.NoSuchProcess, psutil.AccessDenied):
                self._is_ours[process_id] = False
        return self._is_ours[process_id]

    def _has_context(self) -> bool | None:
        """Says whether torch is on this GPU. It cannot tell until it has started CUDA."""
        if not (uuids := devices.cuda_uuids()):
            return None
        return (self._gpu.uuid or "").partition("-")[2] in [uuids[n] for n in devices.cuda_devices_in_use()]

    def _read_use(self) -> None:
        for sample in self._gpu.use_by_process(self._seen_until_us):
            self._seen_until_us = max(self._seen_until_us, sample.at_us)
            self._percents[self._belongs_to_us(sample.process_id)] += sample.percent
            if sample.percent >= _NOTABLE_PERCENT:
                self._busy_ids.add(sample.process_id)
