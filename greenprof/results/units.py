"""Words stored seconds, bytes and joules in units that read well, and reads such units back."""

import decimal
import math

from greenprof.results.metrics import METRICS, is_energy

UNKNOWN = "–"

_DECIMAL = [(1, ""), (1e3, "k"), (1e6, "M"), (1e9, "G"), (1e12, "T"), (1e15, "P")]
SCALES: dict[str, list[tuple[float, str]]] = {
    "s": [(1e-9, "ns"), (1e-6, "µs"), (1e-3, "ms"), (1, "s"), (60, "min"), (3600, "h")],
    "B": [(1024**power, name) for power, name in enumerate(["B", "KiB", "MiB", "GiB", "TiB"])],
    "J": [(1e-9, "nJ"), (1e-6, "µJ"), (1e-3, "mJ"), (1, "J"), (1e3, "kJ"), (1e6, "MJ")],
    "g": [(1e-9, "ng"), (1e-6, "µg"), (1e-3, "mg"), (1, "g"), (1e3, "kg"), (1e6, "t")],
    "count": _DECIMAL,
    "FLOP/s": [(divisor, f"{prefix}FLOP/s") for divisor, prefix in _DECIMAL],
    "FLOPs": [(divisor, f"{prefix}FLOPs") for divisor, prefix in _DECIMAL],
    "B/s": [(divisor, f"{prefix}B/s") for divisor, prefix in _DECIMAL],
    "share": [(0.01, "%")],
}
_BYTES = {name.lower(): size for size, name in SCALES["B"]} | {f"{name.lower()}b": size for size, name in _DECIMAL}
_BYTES |= {"bytes": 1}
_ALSO_WRITTEN: dict[str, dict[str, float]] = {
    "J": {"mWh": 3.6, "Wh": 3600, "kWh": 3.6e6},
    "W": {"mW": 1e-3, "kW": 1e3},
    "count": {"K": 1e3, "B": 1e9},
    "items/s": {"/s": 1, "k": 1e3},
}


def scale_for(value: float, unit: str) -> tuple[float, str]:
    """Gives the divisor and unit in which `value` reads best."""
    scales = SCALES.get(unit, [(1, unit)])
    size = abs(value) or 1
    if unit == "s" and size < 100:
        scales = scales[:4]
    return next((scale for scale in reversed(scales) if size >= scale[0] * 0.9995), scales[0])


def quantity(value: float | None, unit: str) -> str:
    """Words a value with three significant digits and a unit, such as "12.3 ms"."""
    if value is None or not math.isfinite(value):
        return UNKNOWN
    if unit == "count" and abs(value) < 1e5 and value == int(value):
        return f"{int(value):,}"
    divisor, name = scale_for(value, unit)
    scaled = value / divisor
    if name in ("min", "h"):
        larger, smaller = divmod(math.floor(abs(scaled) * 60 + 0.5), 60)
        return f"{'-' * (value < 0)}{larger:,} {name} {smaller} {'min' if name == 'h' else 's'}"
    if name == "%":
        return "<0.1%" if 0 < scaled < 0.05 else f"{scaled:.1f}%" if abs(scaled) < 99.95 else f"{scaled:.0f}%"
    if unit == "" and (scaled == 0 or not 0.01 <= abs(scaled) < 1e6):
        return f"{scaled:.2g}"
    if name == "×":
        return f"{scaled:.2f}×" if 0.1 <= scaled < 100 else f"{scaled:.3g}×"
    if name == "B" or scaled == 0 or abs(scaled) >= 99.95:
        return f"{scaled:,.0f} {name}".strip()
    return f"{scaled:#.3g} {name}".strip()


def rough(value: float | None, unit: str) -> str:
    """Words a value with two significant digits, which is all that the CPU energy estimate supports."""
    if value is None or not math.isfinite(value):
        return UNKNOWN
    divisor, name = scale_for(float(f"{value:.2g}"), unit)
    scaled = float(f"{value / divisor:.2g}")
    return (f"{scaled:,.0f} {name}" if scaled == 0 or abs(scaled) >= 10 else f"{scaled:#.2g} {name}").strip()


def with_digits(value: float, digits: int) -> str:
    """Words a number with this many significant digits and no exponent, as in a paper's text."""
    return format(decimal.Decimal(f"{value:.{digits - 1}e}"), "f") if value else "0"


def is_rough(tag: str, source: object = None) -> bool:
    """Says whether a figure follows from the CPU energy estimate. `source` is its row's, where the row has one."""
    return tag in METRICS and is_energy(tag) and ("_estimate_" in tag or source == "estimated")


def shown(tag: str, value: object, source: object = None) -> str:
    """Words any stored value, by its metric's unit if it has one."""
    if value is None:
        return UNKNOWN
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float) and is_rough(tag, source):
        return rough(value, METRICS[tag].unit)
    if isinstance(value, int | float) and (tag in METRICS or tag.endswith("_bytes")):
        return quantity(value, METRICS[tag].unit if tag in METRICS else "B")
    if isinstance(value, tuple):
        return "×".join(map(str, value)) or "scalar"
    return str(value)


def signed(change: float, unit: str) -> str:
    """Words a change with its sign, such as "+3.2 ms"."""
    return ("+" if change > 0 else "−" if change else "") + quantity(abs(change), unit)


def speed_in_words(speedup: float) -> str:
    """Words a speed-up. A slowdown reads better as "11.4× slower" than as "0.0877×"."""
    return f"{speed_factor(speedup)} {'faster' if speedup >= 1 else 'slower'}"


def speed_factor(speedup: float) -> str:
    """Words the size of a speed-up or a slowdown, such as "11.4×"."""
    factor = max(speedup, 1 / speedup)
    return f"{factor:.2f}×" if factor < 10 else f"{quantity(factor, '')}×"


def factor_of(written: str, unit: str) -> float | None:
    """Gives what one `written` is in a metric's own `unit`. A GB is 10⁹ bytes, and a GiB 2³⁰."""
    if unit == "B":
        return _BYTES.get(written.lower())
    written = {"sec": "s", "seconds": "s", "msec": "ms"}.get(written, written).replace("μ", "µ")
    written = "µ" + written[1:] if written.startswith("u") else written
    factors = {name: divisor for divisor, name in SCALES.get(unit, [(1, unit)]) if name}
    return (factors | _ALSO_WRITTEN.get(unit, {})).get(written)
