"""The runs of several ranks as one."""

import dataclasses
import os
import subprocess
import sys

import pytest

import greenprof as gp
from tests.fakes.nvml import GPU_IS_LOST
from tests.support.basics import by_domain, linux_only, sleep_profiled
from tests.support.language_models import charge, gpt2, prompt

RANK = """
import sys, time, torch, torch.distributed as dist, greenprof as gp
from pathlib import Path
rank, folder = int(sys.argv[1]), Path(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
with gp.profile("step", items=8) as run:
    model(torch.ones(8, 4)).sum().backward()
    if rank == 0:
        Path(sys.argv[3]).write_text("11000000")
    time.sleep(0.1)
    dist.barrier()
run.save(folder / f"rank{rank}.json")
dist.destroy_process_group()
"""


@linux_only
@pytest.mark.slow
def test_two_gloo_ranks_merge_and_share_one_sensor(powercap, tmp_path):
    counter = powercap.zone("intel-rapl:0", "package-0").folder / "energy_uj"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, str(n), tmp_path, counter], env=environment) for n in (0, 1)]
    assert [process.wait(200) for process in ranks] == [0, 0]
    second, first = runs = [gp.load(tmp_path / f"rank{n}.json") for n in (1, 0)]
    merged = gp.merge(runs)
    assert (first.energy_j, second.energy_j, merged.energy_per_item_j) == (10, 10, merged.energy_j / 16)
    shorter, longer = sorted(runs, key=lambda run: run.wall_s)
    span_s = max(run.started_at + run.wall_s for run in runs) - min(run.started_at for run in runs)
    assert merged.energy_j == pytest.approx(10 + 10 * (span_s - longer.wall_s) / shorter.wall_s, rel=1e-3)
    assert list(merged.ranks.wall_s) == [first.wall_s, second.wall_s]
    assert (merged.cpu_s, set(merged.layers["rank"])) == (first.cpu_s + second.cpu_s, {0, 1})
    second.system["host"] = "another"
    assert gp.merge(runs).energy_j == 20


@pytest.mark.parametrize(
    ("spans", "covered_s", "is_attributed"),
    [
        ([(0, 1), (0.8, 1)], 1.8, True),
        ([(0, 2), (1, 2), (2.5, 1), (5, 1)], 4.5, True),
        ([(0, 3), (1, 1)], 3, False),
        ([(0, 1), (2, 1)], 2, False),
        ([(0, 5), (0.01, 5)], 5.01, False),
    ],
)
def test_overlapping_runs_keep_all_their_energy_as_in_a_total(spans, covered_s, is_attributed, powercap, clock):
    watts = {powercap.zone("intel-rapl:0", "package-0"): 100, powercap.zone("intel-rapl:0:0", "core"): 60}
    with powercap.drawing(watts):
        runs = [dataclasses.replace(sleep_profiled(seconds), started_at=1.7e9 + start) for start, seconds in spans]
    merged = gp.merge(runs)
    rows = by_domain(merged)
    assert [merged.energy_j, gp.total(runs).energy_j] == pytest.approx([100 * covered_s] * 2, rel=1e-5)
    assert list(rows.energy_j) == pytest.approx([100 * covered_s, 60 * covered_s], rel=1e-5)
    assert list(rows.power_w) == pytest.approx([100, 60], rel=1e-5)
    marks = [rows.method["package-0"], " ".join(merged.notes), str(merged.summary.note["energy_j"])]
    assert ["attributed by time" in mark for mark in marks] == [is_attributed] * 3
    sources = {result.summary.source["energy_j"] for result in (merged, gp.total(runs))}
    assert sources == {"attributed" if is_attributed else "measured"}


def test_a_rank_whose_gpu_gave_no_reading_makes_the_sum_partial(nvml, powercap, monkeypatch, clock):
    nvml.add(100), nvml.add(300, energy_status=GPU_IS_LOST, power_status=GPU_IS_LOST)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): 50}), gp.profile() as first:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
        second = sleep_profiled(1)
    ranks = [first, dataclasses.replace(second, system=second.system | {"process_id": 1 << 30})]
    assert (gp.merge(ranks).energy_status, gp.total(ranks).energy_status) == ("partial", "partial")


def test_the_sensors_of_several_machines_are_told_apart(nvml, clock):
    nvml.add(100)
    run = sleep_profiled(1)
    merged = gp.merge([dataclasses.replace(run, system=run.system | {"host": host}) for host in ("left", "right")])
    assert list(merged.gpus.gpu) == ["left: gpu0", "right: gpu0"]


def test_ranks_that_each_call_their_card_gpu0_are_both_counted(nvml, monkeypatch, clock):
    nvml.add(watts=100), nvml.add(watts=300)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with gp.profile() as first:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
        with gp.profile() as second:
            clock.sleep(0.5)
    merged = gp.merge([first, second])
    assert merged.energy_j == first.energy_j + second.energy_j
    assert by_domain(merged).index.is_unique


def test_ranks_generate_side_by_side_and_a_lower_bound_stays_one(work):
    model = gpt2()
    charge(work, model.lm_head, 1)
    with gp.profile() as short:
        model.generate(prompt(1), max_new_tokens=2)
    with gp.profile(roofline=True) as long:
        model.generate(prompt(1), max_new_tokens=8)
    merged = gp.merge([short, long])
    assert (merged.tokens_per_s, merged.summary.source["flops"]) == (10 / 8, "lower bound")
