"""A marked estimate for a CPU that no sensor covers."""

from statistics import fmean
from typing import Any

# Watts per fully loaded vCPU at AWS, Azure and GCP: Cloud Carbon Footprint's methodology, Appendix I.
BUSY_VCPU_W = (3.5, 3.76, 4.26)


def cpu_energy_estimate(cpu_s: float) -> dict[str, Any]:
    low_w, high_w = min(BUSY_VCPU_W), max(BUSY_VCPU_W)
    return {
        "energy_estimate_j": cpu_s * fmean(BUSY_VCPU_W),
        "energy_estimate_low_j": cpu_s * low_w,
        "energy_estimate_high_j": cpu_s * high_w,
        "energy_estimate_method": (
            f"An estimate: CPU time × {low_w}–{high_w} W per busy vCPU (Cloud Carbon Footprint's server averages). "
            "The range is that of the coefficients, not an error bar. "
            "It leaves out idle power, most memory, GPUs and cooling."
        ),
    }
