"""A marked estimate for a CPU that no sensor covers."""

from greenprof.results.records.energy import CpuEstimate

# Watts per fully loaded vCPU at AWS, Azure and GCP: Cloud Carbon Footprint's methodology, Appendix I.
BUSY_VCPU_W = (3.5, 3.76, 4.26)


def cpu_estimate(cpu_s: float) -> CpuEstimate:
    low_w, high_w = min(BUSY_VCPU_W), max(BUSY_VCPU_W)
    return CpuEstimate(
        energy_j=cpu_s * sum(BUSY_VCPU_W) / len(BUSY_VCPU_W),
        low_j=cpu_s * low_w,
        high_j=cpu_s * high_w,
        method=(
            f"This is an estimate: CPU time multiplied by {low_w} to {high_w} W per busy vCPU, which are Cloud Carbon "
            "Footprint's averages for servers. The range is the spread of those averages, and is not an error bar."
        ),
    )
