"""The runs of several ranks as one."""

import os
import subprocess
import sys

import pytest

import greenprof as gp
from tests.support.basics import by_domain, linux_only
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
    assert (first.energy_j, second.energy_j, merged.energy_j, merged.energy_per_item_j) == (10, 10, 10, 10 / 16)
    assert list(merged.ranks.wall_s) == [first.wall_s, second.wall_s]
    assert (merged.cpu_s, set(merged.layers["rank"])) == (first.cpu_s + second.cpu_s, {0, 1})
    second.system["host"] = "another"
    assert gp.merge(runs).energy_j == 20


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
