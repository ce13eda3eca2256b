"""Energy and power of NVIDIA GPUs, through NVML."""

from greenprof.energy.sensors.protocol import Domain, ReadError
from greenprof.system import nvidia

_SCOPE = "the whole GPU, not this process alone"


class Nvml:
    name = "nvml"

    def domains(self) -> list[Domain]:
        return [
            Domain("nvml", gpu.label, "gpu", _SCOPE, problem=ReadError(*gpu.problem))
            if gpu.problem
            else Domain("nvml", gpu.label, "gpu", _SCOPE, gpu.joules, gpu.watts, source=gpu.uuid)
            for gpu in nvidia.visible_gpus()
        ]
