"""Work for child processes. A spawned one imports it by this name."""

import os
import signal
import time

import torch
from torch import nn

STEPS = 12


def augment():
    time.sleep(0.024)


def decode():
    time.sleep(0.006)


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        decode(), augment()
        return torch.ones(8)


def write_log():
    time.sleep(0.1)


def train(model, after_step=bool):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(STEPS):
        model(torch.ones(2, 8)).sum().backward()
        optimizer.step()
        after_step()


def load_checkpoint():
    time.sleep(2)


def rank_main(rank, store, waits_in="backward", saved_in=None, slow_to_start=None):
    """Rank 1 is slow after each step. Rank 0 waits for it in the backward pass, or at a barrier."""
    if rank == slow_to_start:
        load_checkpoint()
    # The first optimizer imports much of torch. The ranks meet after that, or one would wait for the other's.
    torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.0)
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))

    def after_step():
        if rank == 1:
            write_log()
        if waits_in == "barrier":
            torch.distributed.barrier()

    if saved_in:
        import greenprof as gp

        with gp.profile() as run:
            train(model, after_step)
        run.save(os.path.join(saved_in, f"{rank}.json"))
    else:
        train(model, after_step)
    torch.distributed.destroy_process_group()


def tokenize(seconds):
    time.sleep(seconds)
    return seconds


def train_and_die():
    train(nn.Linear(8, 1), write_log)
    os.kill(os.getpid(), signal.SIGKILL)
