"""Plays a sensor from the trace of `system-info --check --output`, with all the habits that it had."""

import bisect


class Replayed:
    """For `register_sensor`. The trace begins when this is made."""

    def __init__(self, trace, domain, clock):
        sensor = next(one for one in trace["sensors"] if one["domain"] == domain)
        self.name, began = domain, clock.now()

        def player(readings):
            return lambda: readings["values"][max(0, bisect.bisect(readings["times_s"], clock.now() - began) - 1)]

        for method in ("joules", "watts"):
            if sensor[method]["values"]:
                setattr(self, method, player(sensor[method]))
