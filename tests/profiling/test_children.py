"""DataLoader workers, pools and ranks that a block starts."""

import multiprocessing
import re
import sys
import time

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import greenprof as gp
from greenprof.views.pages.registry import page_of
from tests.support import child_work
from tests.support.basics import linux_only

pytestmark = [linux_only, pytest.mark.slow(oldest=True), pytest.mark.filterwarnings("ignore:.*fork")]
FORK = multiprocessing.get_context("fork") if sys.platform == "linux" else None


def epoch(loader):
    model = nn.Linear(8, 1)
    with gp.profile() as run:
        for batch in loader:
            model(batch).sum().backward()
    return run


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_report_their_functions(method):
    run = epoch(DataLoader(child_work.Images(), 2, num_workers=2, multiprocessing_context=method))
    times_s = run.functions.query("worker == 'DataLoader workers'").set_index("function").total_s
    assert times_s["Images.__getitem__"] >= 0.8 * 60 * 0.03
    assert times_s["augment"] / times_s["Images.__getitem__"] == pytest.approx(0.8, abs=0.15)
    if method == "fork":  # other workers import torch first, which can take longer than the epoch
        assert "In DataLoader workers, `augment` takes" in page_of(run).sentences()


def test_workers_that_live_on_stop_their_profile_and_a_later_one_says_how_to_see_them():
    loader = DataLoader(child_work.Images(), 2, num_workers=1, persistent_workers=True)
    first = epoch(loader)
    (evidence,) = first.advice.evidence[first.advice.finding == "The model waits for data"]
    assert re.search(r"`augment` takes \d+% of the workers' time", evidence)
    assert "began before this profile" in " ".join(epoch(loader).notes) and "began before" not in " ".join(first.notes)
    list(plain := DataLoader(range(2), num_workers=1, persistent_workers=True))
    threads = [psutil.Process(one._iterator._workers[0].pid).num_threads() for one in (loader, plain)]
    assert threads[0] == threads[1]


def test_a_pool_that_is_terminated_has_reported():
    with gp.profile() as run, FORK.Pool(2) as pool:
        assert pool.map(child_work.tokenize, [0.6, 0.6], chunksize=1) == [0.6, 0.6]
    (row,) = run.functions.query("function == 'tokenize'").itertuples()
    assert row.worker == "process ForkPoolWorker" and row.total_s > 0.6


def fails():
    raise SystemExit(3)


def test_a_child_keeps_its_exit_code_and_its_process_object_is_left_as_it_was():
    class Custom(FORK.Process):
        def run(self):
            fails()

    children = [FORK.Process(target=fails), Custom()]
    with gp.profile() as run:
        for child in children:
            child.start()
            child.join()
    assert [child.exitcode for child in children] == [3, 3] and run.status == "ok"
    assert all("run" not in vars(child) for child in children)


def test_a_child_that_is_killed_loses_only_its_own_last_figures():
    with gp.profile() as run:
        (child := FORK.Process(target=child_work.train_and_die)).start()
        child.join()
    assert child.exitcode == -9 and run.status == "ok"
    assert "write_log" in set(run.functions.function) or "was killed" in " ".join(run.notes)


def test_a_child_that_outlives_the_block_does_not_hold_it_up():
    began = time.monotonic()
    with gp.profile():
        (child := FORK.Process(target=child_work.tokenize, args=(600,))).start()
        time.sleep(0.2)
    assert child.is_alive() and time.monotonic() - began < 30
    child.kill(), child.join()


def check_straggler(run):
    ranks, waited_s = run.ranks.set_index("rank"), (child_work.STEPS - 1) * 0.1
    assert ranks.wait_s[0] - ranks.wait_s[1] == pytest.approx(waited_s, rel=0.35)
    assert (ranks.step_s >= 0.1).all() and run.steps["count"].sum() == child_work.STEPS
    assert re.match(r"Rank 1 is the straggler.* mostly in `write_log`", page_of(run).sentences())
    assert run.breakdown.wall_s.sum() == pytest.approx(run.wall_s)
    assert run.breakdown.wall_s["other"] >= 0.9 * waited_s > run.breakdown.wall_s["backward"]


@pytest.mark.parametrize(("waits_in", "slow_to_start"), [("backward", 0), ("barrier", 1)])
def test_ranks_that_the_block_starts_become_one_run_that_names_the_straggler(waits_in, slow_to_start, tmp_path):
    with gp.profile() as run:
        torch.multiprocessing.spawn(child_work.rank_main, (tmp_path / "store", waits_in, None, slow_to_start), nprocs=2)
    check_straggler(run)
    run.save(tmp_path / "run.json")
    check_straggler(gp.load(tmp_path / "run.json"))


def test_merge_names_the_straggler_too(tmp_path):
    torch.multiprocessing.spawn(child_work.rank_main, (tmp_path / "store", "backward", tmp_path), nprocs=2)
    check_straggler(gp.merge(sorted(tmp_path.glob("*.json"))))


def test_children_that_train_one_after_another_are_workers_and_not_ranks():
    with gp.profile() as run:
        for _ in range(3):
            (child := FORK.Process(target=child_work.train, args=(nn.Linear(8, 1), child_work.augment))).start()
            child.join()
    assert run.ranks.empty and run.functions.set_index("function").total_s["augment"] >= 0.7 * 3 * 12 * 0.024


def test_children_that_were_killed_leave_no_descriptors_open():
    spawn, counts = multiprocessing.get_context("spawn"), []
    with gp.profile():
        for _ in range(6):
            (child := spawn.Process(target=time.sleep, args=(60,))).start()
            child.kill(), child.join(), child.close()
            counts.append(psutil.Process().num_fds())
    assert min(counts[3:]) <= counts[1]  # the sampler may have a file open at any one moment
