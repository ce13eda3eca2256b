"""Meters the whole of a benchmark, a comparison, a sweep or a suite, warm-up and all, for the total."""

import dataclasses
import os
from types import TracebackType
from typing import Self

from greenprof._util import clocks
from greenprof._util.interrupts import HeldInterrupts
from greenprof.energy.meter import EnergyMeter
from greenprof.energy.summary import energy_use
from greenprof.results.records.energy import EnergyUse
from greenprof.results.records.notes import Failures
from greenprof.results.records.spending import Spending
from greenprof.results.result import Result, add_notes
from greenprof.system import nvidia
from greenprof.system.cpu_time import CpuTime
from greenprof.system.machine import describe_system, parent_ids
from greenprof.totals import ledger, spending

_ENERGY = "Reading the energy of the whole job"


class JobMeter:
    """Measures the time and energy of its `with` block, and enters them in the ledger even if the block fails."""

    def __init__(self, name: str, kind: str, *, energy: bool, estimate: bool = True, server: int | None = None) -> None:
        self._name, self._kind, self._estimate, self._clock = name, kind, estimate, clocks.current
        self._failures, self._wants_energy = Failures(), energy
        self._meter: EnergyMeter | None = None
        self._cpu = CpuTime(lambda: 0.0, self._failures, server)
        self._began: float | None = None
        self._spending: Spending | None = None

    def __enter__(self) -> Self:
        try:
            with HeldInterrupts():
                with self._failures.contained(_ENERGY):
                    if self._wants_energy:
                        self._meter = EnergyMeter(self._clock, is_attended=False)
                        self._meter.start()
                self._cpu.start()
                self._began = self._clock.now()
                self._start_date = self._clock.date_of(self._began)
                ledger.opened(self, self._start_date)
        except KeyboardInterrupt:
            self.stop()
            raise
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.stop()

    def stop(self) -> list[Spending]:
        """Ends the measurement, and gives what was used. Later calls give the same."""
        with HeldInterrupts():
            if self._spending is None and self._began is not None:
                self._spending = self._read(self._clock.now() - self._began)
                ledger.closed(self)
                ledger.enter([self._spending])
        return [self._spending] if self._spending else []

    def stop_for(self, result: Result) -> None:
        """Ends the measurement, and keeps it in the result, so that the result's saved copy can be added up."""
        self._name = result.name
        result.records = dataclasses.replace(result.records, spent=self.stop())
        add_notes(result, [note for note in self._failures.notes if note.text not in result.notes])

    def _read(self, wall_s: float) -> Spending:
        self._cpu.stop()
        self._cpu.read_children(final=True)
        use = EnergyUse(status="unavailable" if self._wants_energy else "off")
        gpus = self._failures.attempt("Reading the GPUs", nvidia.visible_gpus) or []
        with self._failures.contained(_ENERGY):
            if meter := self._meter:
                meter.close()
                use, _ = energy_use(meter, wall_s, self._cpu.with_servers_s, estimate=self._estimate, idle_w=None)
        return spending.of_window(
            self._name,
            self._kind,
            self._failures.attempt("Describing the machine", describe_system, gpus) or {},
            use,
            {gpu.label: gpu.uuid for gpu in gpus},
            process_ids=[os.getpid(), *(self._failures.attempt("Describing the machine", parent_ids) or ())],
            started_at=self._start_date,
            wall_s=wall_s,
            cpu_s=self._cpu.seconds,
        )
