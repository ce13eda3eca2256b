"""A powercap tree in a folder."""

import contextlib
import os
import threading
import time

RANGE_UJ = 262_143_328_850


class Zone:
    def __init__(self, folder, name, energy_uj, range_uj):
        self.folder = folder
        folder.mkdir()
        (folder / "name").write_text(f"{name}\n")
        if range_uj:
            (folder / "max_energy_range_uj").write_text(f"{range_uj}\n")
        self.set(energy_uj)

    def set(self, energy_uj, *, may_be_read=True):
        """While no thread can be reading, the file is changed in place, which is many times quicker."""
        counter, content = f"{self.folder}/energy_uj", f"{energy_uj}\n".encode()
        if may_be_read:
            (self.folder / "draft").write_bytes(content)
            os.replace(self.folder / "draft", counter)
        else:
            descriptor = os.open(counter, os.O_WRONLY | os.O_CREAT, 0o666)
            os.ftruncate(descriptor, os.write(descriptor, content))
            os.close(descriptor)
        self.energy_uj = energy_uj

    def add(self, joules):
        self.set(self.energy_uj + round(joules * 1e6))


class Powercap:
    def __init__(self, root, clock=None):
        """Without a simulated `clock`, a thread moves the counters in real time."""
        self.root, self._clock = root, clock

    def zone(self, entry, name, energy_uj=1_000_000, range_uj=RANGE_UJ):
        return Zone(self.root / entry, name, energy_uj, range_uj)

    def drawing(self, watts_by_zone):
        """Keep the counters rising at a constant power."""
        now = (lambda: self._clock.time) if self._clock else time.perf_counter
        starts, began = {zone: zone.energy_uj for zone in watts_by_zone}, now()

        def update():
            elapsed = now() - began
            for zone, watts in watts_by_zone.items():
                zone.set(starts[zone] + round(watts * elapsed * 1e6), may_be_read=not self._clock)

        return self._updating(update)

    def following(self, read_uj):
        """A package whose counter is what `read_uj` gives."""
        zone = self.zone("intel-rapl:0", "package-0", read_uj())
        return self._updating(
            lambda: (now := read_uj()) != zone.energy_uj and zone.set(now, may_be_read=not self._clock)
        )

    def _updating(self, update):
        return self._clock.follow(update) if self._clock else _in_a_thread(update)


@contextlib.contextmanager
def _in_a_thread(update):
    done = threading.Event()

    def tick():
        while not done.wait(0.002):
            update()

    thread = threading.Thread(target=tick)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
