"""Who else is on a GPU, and how much of its use is this process's."""

import contextlib
import os
import sys
import time

import psutil

from greenprof.system import nvidia, torch_devices

_SANDBOX_ID = 1  # some sandboxes give this for the process that asks


class GpuUsers:
    """Child processes count as this one."""

    def __init__(self, gpu: nvidia.Gpu) -> None:
        self.others: int | None = None
        self._gpu = gpu
        self._is_listed = False
        self._own_percents = self._all_percents = 0
        self._seen_until_us = int(time.time() * 1e6)

    def read(self) -> None:
        if (ids := self._gpu.process_ids()) is None:
            return
        own, hidden = _ours_among(ids)
        others = sum(pid not in own for pid in ids) - hidden
        self.others = max(self.others or 0, others)
        self._is_listed |= len(ids) > others
        if self.others and not hidden:
            for sample in self._gpu.use_by_process(self._seen_until_us):
                self._seen_until_us = max(self._seen_until_us, sample.at_us)
                self._own_percents += sample.percent if sample.process_id in own else 0
                self._all_percents += sample.percent

    def share(self, busy_percent: float | None) -> float | None:
        """None where other processes were there, and NVML does not say who used how much."""
        if self._all_percents:
            return self._own_percents / self._all_percents
        if self.others is None:
            return None
        if self._is_listed:
            return None if self.others else 1.0
        return 0.0 if self.others or busy_percent == 0 else None  # a busy GPU with no process on it hides them


def _ours_among(ids: list[int]) -> tuple[set[int], bool]:
    """Our ids, and whether we are listed under another. In a container, NVML may give the host's ids."""
    own = {os.getpid()}
    if set(ids) <= own:
        return own, False
    with contextlib.suppress(psutil.Error):
        own |= {child.pid for child in psutil.Process().children(recursive=True)}
    if not own.isdisjoint(ids):
        return own, False
    may_be_there = torch_devices.cuda_uuids() or any(name in sys.modules for name in ("onnxruntime", "jax", "cupy"))
    return own, _SANDBOX_ID in ids or bool(may_be_there and not all(map(psutil.pid_exists, ids)))
