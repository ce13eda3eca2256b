"""What does a profile cost a training run that has DataLoader workers, or two ranks?"""

import os
import statistics
import tempfile
import time

import torch
from harness import Targets, interleaved
from torch import nn

import greenprof as gp

STEPS, ROUNDS = 80, 12


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 8 * STEPS

    def __getitem__(self, index):
        return torch.rand(3, 96, 96).flip(2).sqrt()[:, ::3, ::3]


def network():
    blocks = [(nn.Conv2d(width, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for width in (3, 64, 64)]
    return nn.Sequential(*(layer for block in blocks for layer in block))


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    for batch in batches:
        model(batch).mean().backward()
        optimizer.step()


def with_workers():
    train(network(), torch.utils.data.DataLoader(Images(), 8, num_workers=2, multiprocessing_context="fork"))


def rank_main(rank, store):
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    train(nn.parallel.DistributedDataParallel(network()), [torch.rand(8, 3, 32, 32)] * STEPS)
    torch.distributed.destroy_process_group()


def with_ranks():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(rank_main, (os.path.join(folder, "store"),), 2, start_method="fork")


def seconds(work, *, is_profiled):
    began = time.perf_counter()
    (gp.profile()(work) if is_profiled else work)()
    return time.perf_counter() - began


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD(network().parameters())  # it imports much of torch, which each child would otherwise do again
    targets = Targets()
    for work in (with_workers, with_ranks):
        seconds(work, is_profiled=True)
        times = interleaved(
            {on: lambda on=on, work=work: seconds(work, is_profiled=on) for on in (False, True)}, ROUNDS
        )
        ratio = statistics.median(on / off for on, off in zip(times[True], times[False], strict=True))
        targets.at_most(f"{work.__name__}, {statistics.median(times[False]):.1f} s, time with a profile", ratio, 1.03)
    targets.exit()
