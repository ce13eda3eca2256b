"""AMD GPUs, through a fake of amdsmi."""

import sys
import types

import pytest

import greenprof as gp
from greenprof.energy.sensors import amd, registry
from tests.fakes.amdsmi import DESKTOP_RYZEN, FUTURE_CHIP, MI210, MI250, MI300A, MI300X, RYZEN_AI_MAX, FakeAmdsmi
from tests.support.basics import by_domain, powers, sleep_profiled, spin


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


@pytest.fixture
def amdsmi(monkeypatch, tmp_path, clock):
    fake = FakeAmdsmi(clock)
    monkeypatch.setitem(sys.modules, "amdsmi", fake)
    monkeypatch.setattr(amd, "DRIVER", str(tmp_path))
    monkeypatch.setattr(registry, "SENSORS", [amd.Amd() if one.name == "amdsmi" else one for one in registry.SENSORS])
    for runtime in ("ROCR", "HIP", "CUDA"):
        monkeypatch.delenv(f"{runtime}_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(registry.Nvml, "domains", lambda self: [])
    return fake


def in_order(watts):
    return pytest.approx({f"amd{number}": each for number, each in enumerate(watts)}, rel=0.01)


def profile_cpu_work(clock):
    with gp.profile() as run:
        spin(0.05)
        clock.sleep(2)
    return run


@pytest.mark.parametrize("has_ids", [True, False], ids=["rocm 6.4", "rocm 6.3"])
@pytest.mark.parametrize(
    ("settings", "watts"),
    [
        ({}, [100, 200, 300]),
        ({"ROCR": "2,0"}, [300, 100]),
        ({"ROCR": ""}, []),
        ({"ROCR": "1,2", "HIP": "1"}, [300]),
        ({"ROCR": "1,2", "CUDA": "0"}, [200]),
        ({"ROCR": "1,2", "HIP": "1", "CUDA": "0"}, [300]),
        ({"ROCR": "2", "HIP": "2"}, []),
        ({"ROCR": "0, GPU-00c0ffee00000003"}, [100, 300]),
        ({"ROCR": "gpu-AB12,0", "HIP": "0"}, [200]),
        ({"ROCR": "1,GPU-ab,2"}, [200]),  # two UUIDs start so, which ends the list
        ({"ROCR": "1,1,2"}, [200]),
        ({"ROCR": "0,7,1"}, [100]),
        ({"HIP": "GPU-00c0ffee00000003"}, [300]),
    ],
    ids=str,
)
def test_rocr_hides_gpus_before_hip_numbers_them(amdsmi, monkeypatch, has_ids, settings, watts):
    amdsmi.add(100, serial=0xAB00_0000_0000_0001)
    amdsmi.add(200, serial=0xAB12_0000_0000_0002)
    amdsmi.add(300, serial=0x00C0_FFEE_0000_0003)
    if not has_ids:
        monkeypatch.delattr(FakeAmdsmi, "amdsmi_get_gpu_enumeration_info")
    for runtime, setting in settings.items():
        monkeypatch.setenv(f"{runtime}_VISIBLE_DEVICES", setting)
    assert powers(sleep_profiled(2)) == in_order(watts)


def test_a_uuid_that_cannot_be_matched_gives_a_reason(amdsmi, monkeypatch):
    amdsmi.add(100, serial=None)
    monkeypatch.delattr(FakeAmdsmi, "amdsmi_get_gpu_enumeration_info")
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "GPU-ab12000000000002")
    assert "by index" in by_domain(sleep_profiled(0)).fix["amd0"]


def test_an_older_amdsmi_gives_hips_order_through_the_kernels_nodes_or_else_no_figure(amdsmi, monkeypatch):
    amdsmi.add(300, hip_id=1)
    amdsmi.add(100, hip_id=0)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    monkeypatch.delattr(FakeAmdsmi, "amdsmi_get_gpu_enumeration_info")
    assert powers(sleep_profiled(2)) == in_order([100])
    monkeypatch.delattr(FakeAmdsmi, "amdsmi_get_gpu_kfd_info")
    run = sleep_profiled(2)
    assert (run.energy_j, "by UUID" in by_domain(run).fix["amd0"]) == (None, True)


@pytest.mark.parametrize(
    ("metrics_format", "watts", "status"), [(1, 78 + 80, "measured"), (3, 78, "measured"), (None, 78, "partial")]
)
def test_an_unknown_chip_is_added_to_the_package_only_if_it_is_a_card(
    metrics_format, watts, status, amdsmi, powercap, monkeypatch
):
    amdsmi.add(80, FUTURE_CHIP, metrics_format=metrics_format)
    if metrics_format is None:
        monkeypatch.delattr(FakeAmdsmi, "amdsmi_get_gpu_metrics_header_info")
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): 78}):
        run = sleep_profiled(2)
    assert (run.energy_j, run.energy_status) == (pytest.approx(2 * watts, rel=0.01), status)


@pytest.mark.parametrize("function", [name for name in vars(FakeAmdsmi) if name.startswith("amdsmi_")])
def test_any_call_that_fails_leaves_the_right_figure_or_a_reason(function, amdsmi, powercap, monkeypatch):
    amdsmi.add(300)
    monkeypatch.setattr(FakeAmdsmi, function, lambda *_: 1 / 0)
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): 78}):
        rows = by_domain(sleep_profiled(2))
    assert rows.power_w["package-0"] == pytest.approx(78)
    if function in ("amdsmi_init", "amdsmi_get_processor_handles"):
        assert "ZeroDivisionError" in rows.reason["amd0"]
    else:
        assert rows.power_w["amd0"] == pytest.approx(300, rel=0.01)


def test_indices_skip_the_gpus_that_a_container_lacks(amdsmi, monkeypatch):
    amdsmi.add(300, hip_id=5)
    amdsmi.add(100, hip_id=0)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert powers(sleep_profiled(2)) == in_order([300])


@pytest.mark.parametrize("silence", [0, "N/A"])
@pytest.mark.parametrize(
    ("setting", "watts", "remark"),
    [
        ("0,1,2,3", {"amd0": 500, "amd2": 400}, "GPUs 0 and 1"),
        ("3,0,2", {"amd0": 400, "amd1": 500}, "GPUs 0 and 2"),
        ("2", {"amd0": 400}, "hidden"),
        ("3", {"amd0": 400}, "hidden"),
    ],
)
def test_an_mi250_counts_once_whichever_dies_are_visible(
    amdsmi, powercap, monkeypatch, silence, setting, watts, remark
):
    for card_w in (500, 400):
        amdsmi.add(card_w, MI250)
        amdsmi.add(silence, MI250)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", setting)
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): 90}):
        run = sleep_profiled(2)
    assert powers(run) == pytest.approx({"package-0": 90, **watts}, rel=0.01)
    assert run.energy_status == "measured"
    assert "both dies" in by_domain(run).reason["amd0"]
    assert remark in by_domain(run).reason["amd0"]


def test_a_second_die_without_its_first_is_not_given_another_cards_figure(amdsmi):
    amdsmi.add(500, MI250, hip_id=0)
    amdsmi.add(0, MI250, hip_id=3)
    run = sleep_profiled(2)
    assert powers(run) == in_order([500])
    assert "both dies" in by_domain(run).fix["amd1"]


@pytest.mark.parametrize("chip", [MI210, MI300X])
def test_the_relatives_of_the_mi250_and_the_mi300a_are_plain_gpus(amdsmi, clock, chip):
    amdsmi.add(250, chip)
    run = profile_cpu_work(clock)
    assert powers(run) == in_order([250])
    assert "dies" not in str(by_domain(run).reason["amd0"])
    assert run.energy_estimate_j > 0


@pytest.mark.parametrize(
    ("chip", "counted"),
    [(RYZEN_AI_MAX, {"package-0": 78}), (DESKTOP_RYZEN, {"package-0": 78}), (MI300A, {"amd0": 80})],
)
def test_an_apu_is_not_added_to_its_own_package(amdsmi, powercap, clock, chip, counted):
    amdsmi.add(80, chip)
    amdsmi.add(300)
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): 78}):
        run = profile_cpu_work(clock)
    assert powers(run) == pytest.approx({**counted, "amd1": 300}, rel=0.01)
    assert (run.energy_status, run.energy_estimate_j) == ("measured", None)


@pytest.mark.parametrize("chip", [RYZEN_AI_MAX, MI300A])
@pytest.mark.parametrize("has_zone", [False, True], ids=["absent", "unreadable"])
def test_without_rapl_an_apu_stands_for_its_cpu_and_gets_no_estimate(amdsmi, powercap, clock, chip, has_zone):
    amdsmi.add(80, chip)
    if has_zone:
        (powercap.zone("intel-rapl:0", "package-0").folder / "energy_uj").unlink()
    run = profile_cpu_work(clock)
    assert (run.energy_j, run.energy_status) == (pytest.approx(2 * 80, rel=0.01), "measured")
    assert run.energy_estimate_j is None
    assert "both CPU and GPU" in by_domain(run).scope["amd0"]


@pytest.mark.parametrize(("watts", "chip"), [("N/A", RYZEN_AI_MAX), (30, DESKTOP_RYZEN)])
def test_an_apu_that_cannot_stand_for_its_cpu_leaves_the_estimate(amdsmi, clock, watts, chip):
    amdsmi.add(watts, chip)
    run = profile_cpu_work(clock)
    assert run.energy_j is None
    assert run.energy_estimate_j > 0
