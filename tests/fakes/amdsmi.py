"""Stands for the amdsmi module, and spells its answers as version 7.0 does."""

import types

# PCI device ids from libdrm's amdgpu.ids, and targets from LLVM's list of AMD processors.
MI210 = (0x740F, "gfx90a")
MI250 = (0x740C, "gfx90a")
MI300A = (0x74A0, "gfx942")
MI300X = (0x74A1, "gfx942")
RYZEN_AI_MAX = (0x1586, "gfx1151")
DESKTOP_RYZEN = (0x164E, "gfx1036")
FUTURE_CHIP = (0x9999, "gfx1999")

MICROJOULES_PER_COUNT = 15.3


class FakeAmdsmi:
    AmdSmiInitFlags = types.SimpleNamespace(INIT_AMD_GPUS=2)

    def __init__(self, clock):
        self._clock, self._gpus = clock, []

    def add(self, watts, chip=MI210, *, serial=1, hip_id=None, metrics_format=1):
        """`watts` is "N/A" for a GPU that reports nothing. The kernel gives an APU's metrics format 2 or 3."""
        hip_id = len(self._gpus) if hip_id is None else hip_id
        gpu = types.SimpleNamespace(watts=watts, chip=chip, serial=serial, hip_id=hip_id, metrics_format=metrics_format)
        self._gpus.append(gpu)

    def amdsmi_init(self, flags):
        pass

    def amdsmi_get_processor_handles(self):
        return list(self._gpus)

    def amdsmi_get_gpu_enumeration_info(self, gpu):
        return {"hip_id": gpu.hip_id, "hip_uuid": f"GPU-{gpu.serial:016x}"}

    def amdsmi_get_gpu_kfd_info(self, gpu):
        return {"node_id": 2 + gpu.hip_id}  # the CPUs' nodes come first

    def amdsmi_get_gpu_metrics_header_info(self, gpu):
        return {"format_revision": gpu.metrics_format}

    def amdsmi_get_gpu_asic_info(self, gpu):
        device_id, target = gpu.chip
        serial = f"0x{gpu.serial:016X}" if gpu.serial else "N/A"
        return {"device_id": hex(device_id), "target_graphics_version": target, "asic_serial": serial}

    def amdsmi_get_power_info(self, gpu):
        return {"current_socket_power": "N/A", "average_socket_power": gpu.watts}

    def amdsmi_get_energy_count(self, gpu):
        if gpu.watts == "N/A":
            raise RuntimeError("AMDSMI_STATUS_NOT_SUPPORTED")
        count = int(gpu.watts * self._clock.time * 1e6 / MICROJOULES_PER_COUNT)
        return {"energy_accumulator": count, "counter_resolution": MICROJOULES_PER_COUNT}
