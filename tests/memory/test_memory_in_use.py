"""Who holds tensors, arrays and DataFrames, and whether the line that is offered frees them."""

import sys
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import greenprof as gp
from tests.support.kernels import Kernel

KIB, MIB = 1 << 10, 1 << 20


@pytest.fixture(autouse=True)
def no_earlier_failure():
    sys.last_value = None


def in_use(**variables):
    return eval("look()", variables | {"look": gp.memory_in_use})


def sizes(**variables):
    table = in_use(**variables).table
    return {row.holder: (row.bytes, row.own_bytes) for row in table.itertuples()}


def test_views_shares_and_containers():
    tensor, array = torch.ones(KIB), np.ones(KIB)
    found = sizes(
        tensor=tensor,
        nested={"a": [tensor[:1], (torch.ones(2 * KIB),)]},
        corner=array[:1],
        wrapped=torch.from_numpy(array[10:20]),
        frame=pd.DataFrame({"x": np.zeros(KIB), "y": np.zeros(KIB, np.int8)}),
        closure=(lambda kept: lambda: kept)(torch.ones(3 * KIB)),
    )
    assert found == {
        "tensor": (4 * KIB, 0),
        "nested": (12 * KIB, 8 * KIB),
        "corner": (8 * KIB, 0),
        "wrapped": (8 * KIB, 0),
        "frame": (pytest.approx(9 * KIB, abs=200),) * 2,
        "closure": (12 * KIB, 12 * KIB),
    }


def test_a_window_counts_its_extent_and_a_checkpoint_its_input():
    windows = np.lib.stride_tricks.sliding_window_view(np.zeros(KIB), 100)
    assert sizes(windows=windows, other=np.ones(KIB)) == dict.fromkeys(["windows", "other"], (8 * KIB, 8 * KIB))
    if torch.__version__ >= (2, 8):  # older versions hide what the graph keeps
        layer = nn.Linear(256, 1)
        loss = checkpoint(lambda x: layer(x).relu(), torch.ones(KIB, 256), use_reentrant=False).sum()
        assert sizes(loss=loss)["loss"][0] >= MIB


def test_a_model_its_optimizer_and_a_loss_that_keeps_the_graph(tmp_path):
    model = nn.Sequential(nn.Linear(256, 256, bias=False), nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(256)).sum().backward()
    optimizer.step()
    result = in_use(model=model, optimizer=optimizer, loss=model(torch.ones(KIB, 256)).sum())
    table = result.table.set_index("holder")
    assert table.loc["optimizer", ["bytes", "own_bytes", "to_free"]].tolist() == [768 * KIB, 256 * KIB, "del optimizer"]
    assert table.loc["model", ["bytes", "own_bytes", "to_free"]].tolist() == [
        512 * KIB,
        0,
        "del model, optimizer, loss",
    ]
    if torch.__version__ >= (2, 8):  # older versions hide what the graph keeps
        assert table.own_bytes["loss"] == 2 * MIB + 4
    result.save(tmp_path / "held.json")
    assert gp.load(tmp_path / "held.json").to_markdown() == result.to_markdown()


def test_it_runs_none_of_the_users_code_keeps_nothing_alive_and_stops_at_classes_and_globals():
    ran = []

    class Touchy:
        shared = torch.ones(KIB)

        def __init__(self):
            self.kept = torch.ones(KIB)

        def __getattribute__(self, name):
            ran.append(name)
            return object.__getattribute__(self, name)

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            ran.append(function)

    class Listed(list):
        def __iter__(self):
            ran.append("iter")

    variables = {"touchy": Touchy(), "watched": torch.ones(KIB).as_subclass(Watched), "listed": Listed([np.ones(512)])}
    found = sizes(**variables, kind=Touchy, function=in_use, module=torch)
    assert (found, ran) == (dict.fromkeys(variables, (4 * KIB, 4 * KIB)), [])
    array = weakref.ref(variables.pop("listed")[0])
    assert array() is None


def test_a_huge_holder_is_cut_short_and_starves_no_other(monkeypatch):
    ticks = iter(range(10**9))
    monkeypatch.setattr("greenprof.memory.in_use.time", type("Clock", (), {"monotonic": lambda: next(ticks) / 50}))
    result = in_use(huge=[[n] for n in range(500_000)], small=torch.ones(KIB))
    assert (result.complete, list(result.table.holder)) == (False, ["small"]) and "huge" in result.notes[0]


@pytest.mark.slow
def test_in_a_kernel_the_offered_lines_free_the_traceback_and_the_output():
    kernel = Kernel()
    try:
        kernel.run("%load_ext greenprof\nimport greenprof as gp, numpy as np, weakref\nrefs = []")
        kernel.run("def made():\n    refs.append(weakref.ref(array := np.ones(1 << 20)))\n    return array")
        kernel.run("made()")
        kernel.run("def step():\n    batch = made()\n    raise ValueError\ntry: step()\nexcept ValueError: 1 / 0")
        kernel.run("1 +* 2")
        assert "Out[3]" in kernel.run("%greenprof memory").shown("text/html")[0]
        rows = kernel.value("gp.memory_in_use().to_dict()['table']")
        assert {row["holder"]: row["own_bytes"] for row in rows} == {"Out[3]": 8 * MIB, "the last traceback": 8 * MIB}
        for row in rows:
            assert kernel.run(row["to_free"]).status == "ok"
        assert kernel.value("[ref() is None for ref in refs]") == [True, True]
    finally:
        kernel.close()
