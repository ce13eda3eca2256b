"""AMD GPUs, through a fake of amdsmi."""

import sys
import types

import pytest

from greenprof.energy.sensors import amd
from tests.support.basics import by_domain, powers, sleep_profiled


@pytest.mark.parametrize(("key", "error"), [("energy_accumulator", 1), ("power", 1), ("energy_accumulator", 0.01)])
def test_amd_gpus_in_hips_order_with_a_wrong_counter_caught(key, error, monkeypatch, tmp_path, clock):
    library = types.SimpleNamespace(
        AmdSmiInitFlags=types.SimpleNamespace(INIT_AMD_GPUS=2),
        amdsmi_init=lambda flags: None,
        amdsmi_get_processor_handles=lambda: [100, 300],  # a handle is its card's watts
        amdsmi_get_gpu_enumeration_info=lambda card: {"hip_id": {100: 1, 300: 0}[card]},
        amdsmi_get_energy_count=lambda card: {
            key: int(error * card * clock.time * 1e6 / 15.3),
            "counter_resolution": 15.3,
        },
        amdsmi_get_power_info=lambda card: {"current_socket_power": "N/A", "average_socket_power": card},
    )
    monkeypatch.setitem(sys.modules, "amdsmi", library)
    monkeypatch.setattr(amd, "DRIVER", str(tmp_path))
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    run = sleep_profiled(1.1)
    assert powers(run) == pytest.approx({"amd0": 300}, rel=0.1)
    assert by_domain(run).method["amd0"] == ("counter" if error == 1 else "integrated power")
