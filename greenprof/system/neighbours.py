"""Warns when other processes changed the work's time or its energy."""

from greenprof.results.records.notes import Note, warning
from greenprof.system.cpu_time import CpuTime

STARVED_SHARE = 1 / 3  # of the wall time
_SHORTEST_STARVED_S = 0.25
_BUSY_CORES = 0.25


def notes_on(cpu: CpuTime, wall_s: float, *, is_cpu_measured: bool) -> list[Note]:
    share, busy_s = cpu.share(), cpu.machine_busy_s
    if share is None or busy_s is None or share >= 0.9 or not wall_s:
        return []
    if (cores := (1 - share) * busy_s / wall_s) <= _BUSY_CORES:
        return []
    notes = []
    if is_cpu_measured:
        text = (
            f"Other processes kept {cores:.1f} cores busy, and this one had {share:.0%} of the CPU's busy time. "
            "The measured energy includes their work."
        )
        notes.append(warning("cpu_shared", text))
    if cpu.queued_s and cpu.queued_s >= max(STARVED_SHARE * wall_s, _SHORTEST_STARVED_S):
        text = (
            f"Other processes kept {cores:.1f} cores busy, and the work waited for a free core for "
            f"{min(1, cpu.queued_s / wall_s):.0%} of its time. It would be faster on a quiet machine."
        )
        notes.append(warning("cpu_starved", text))
    return notes
