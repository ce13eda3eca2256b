"""A trial's or a candidate's memory is its own, whatever the others have kept."""

import functools
import mmap

import pytest
import torch

import greenprof as gp
from greenprof._util import clocks
from tests.fakes.cuda import FakeGpu
from tests.support.basics import MIB, linux_only

pytestmark = linux_only


def idle():
    clocks.current.sleep(0.001)


def peaks_mib(build, sizes, metric="peak_rss_bytes"):
    """Above that of a first trial, which needs nothing."""
    space = {"number": range(len(sizes) + 1)}
    result = gp.sweep(
        lambda number: build(sizes[number - 1]) if number else idle, space, objective=metric, iterations=2
    )
    return list((result.table[metric][1:] - result.table[metric].fillna(0)[0]) / MIB)


def near(sizes):
    return pytest.approx(sizes, abs=15)


def block(size):
    return b"x" * (size * MIB)


def pages(size):
    mapping = mmap.mmap(-1, size * MIB)
    mapping[:: mmap.PAGESIZE] = b"x" * (size * MIB // mmap.PAGESIZE)
    return mapping


def layer(size):
    return torch.nn.Embedding.from_pretrained(torch.ones(size, MIB // 4))


@pytest.mark.parametrize("make", [block, pages, layer])
def test_what_a_cache_keeps_counts_for_its_own_trial_alone(make):
    cached = functools.cache(make)
    assert peaks_mib(lambda size: lambda: bool(cached(size)), [120, 1, 60]) == near([120, 1, 60])


def test_garbage_in_a_cycle_does_not_count():
    def build(size):
        cycle = [block(size)]
        cycle.append(cycle)
        return lambda: len(cycle)

    assert peaks_mib(build, [120, 1]) == near([120, 1])


@pytest.mark.parametrize("as_work", [lambda model: (model, torch.tensor([0])), lambda model: lambda: model.training])
def test_a_cached_model_counts_for_each_trial_that_uses_it(as_work):
    cached = functools.cache(layer)
    assert peaks_mib(lambda size: as_work(cached(size)), [80, 80, 1, 80]) == near([80, 80, 1, 80])


def test_a_model_from_before_the_sweep_does_not_hide_what_was_kept():
    model, cached = layer(100), functools.cache(block)
    assert peaks_mib(lambda size: cached(size) and (model, torch.tensor([0])), [80, 1]) == near([80, 1])


@pytest.mark.parametrize(("make", "sizes"), [(layer, [50, 120, 1]), (block, [120, 50])])
def test_what_a_trial_pushes_out_of_a_cache_is_not_subtracted(make, sizes):
    cached = functools.lru_cache(1)(make)
    assert peaks_mib(lambda size: lambda: bool(cached(size)), sizes) == near(sizes)


def test_the_sweep_says_what_it_left_out():
    cached = functools.cache(block)
    result = gp.sweep(lambda size: cached(size) and int, {"size": [100, 1]}, objective="peak_rss_bytes", iterations=2)
    assert (result.best, result.table.left_out_bytes[1] / MIB) == ({"size": 1}, near(100))
    assert "Earlier trials kept" in " ".join(result.notes)


@pytest.fixture
def on_gpu(clock, monkeypatch):
    """A function that makes work which keeps this many MiB on a GPU."""
    FakeGpu(clock, monkeypatch).weight()
    sizes = set()

    def stats(index):
        level = dict.fromkeys(["current", "peak"], sum(sizes) * MIB)
        return {"allocated_bytes": {"all": level}, "reserved_bytes": {"all": level}}

    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", stats)
    return lambda size: lambda: (sizes.add(size), clock.sleep(0.01))[1]


@pytest.mark.parametrize("metric", ["peak_allocated_bytes", "peak_reserved_bytes"])
def test_a_sweep_on_a_gpu(on_gpu, metric):
    assert peaks_mib(on_gpu, [300, 20, 100], metric) == [300, 20, 100]


def test_candidates_on_a_gpu(on_gpu):
    table = gp.compare({size: on_gpu(size) for size in (300, 20)}, iterations=2).table
    assert list(table.peak_allocated_bytes / MIB) == [300, 20]


def test_candidates_that_keep_memory():
    cached = functools.cache(block)
    candidates = {size: lambda size=size: bool(cached(size)) for size in (0, 120, 40)}
    peaks = gp.compare(candidates, iterations=2).table.peak_rss_bytes
    assert list((peaks - peaks["0"]) / MIB) == near([0, 120, 40])
