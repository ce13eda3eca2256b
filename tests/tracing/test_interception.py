"""The wrapper on `Module.__call__` changes nothing that the user's code can see."""

import contextlib
import pickle
import re
import traceback

import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof.torch_utils import compat
from tests.support.basics import ROOT, by_layer, run_python
from tests.support.simulated_work import Timed, batch

TORCHS_CALL = nn.Module.__call__
KINDS = ["forward_pre_", "forward_", "full_backward_pre_", "full_backward_"]


def test_every_kind_of_hook_still_runs():
    model, seen = nn.Sequential(nn.Linear(4, 4)), []
    home = nn.modules.module
    registers = [getattr(model[0], f"register_{kind}hook") for kind in KINDS]
    registers += [getattr(home, f"register_module_{kind}hook") for kind in KINDS[:2]]
    for number, register in enumerate(registers):
        with register(lambda *_, number=number: seen.append(number)), gp.profile() as run:
            model(batch()).sum().backward()
        assert list(run.layers.calls) == [1, 1]
    assert set(seen) == set(range(len(registers)))


def test_keywords_may_have_any_name():
    class Picky(nn.Module):
        def forward(this, **kwargs):
            return kwargs

    with gp.profile(ops=True):
        assert Picky()(module=1, args=2) == {"module": 1, "args": 2}


def test_a_bound_call_can_be_pickled_and_outlive_the_block():
    model = nn.Identity()
    with gp.profile() as run:
        bound = model.__call__
        saved = pickle.dumps(bound)
    assert (pickle.loads(saved)(3), bound(4), len(run.layers)) == (3, 4, 0)


def test_profiles_may_end_in_any_order():
    model, first, second = nn.Identity(), gp.profile(), gp.profile()
    runs = [first.__enter__(), second.__enter__()]
    for block in (first, second):
        model(1)
        block.__exit__(None, None, None)
    assert [run.layers.calls.item() for run in runs] == [1, 2]
    assert nn.Module.__call__ is TORCHS_CALL


def test_profiles_that_keep_overlapping_do_not_deepen_the_stack():
    class Depth(nn.Module):
        def forward(self):
            return len(traceback.extract_stack())

    model, depths, runs, earlier = Depth(), set(), [], contextlib.ExitStack()
    for _ in range(10):
        later = contextlib.ExitStack()
        runs.append(later.enter_context(gp.profile()))
        model()
        earlier.close()
        depths.add(model())
        earlier = later
    earlier.close()
    assert len(depths) == 1 and nn.Module.__call__ is TORCHS_CALL
    assert [run.layers.calls.item() for run in runs] == [3] * 9 + [2]


def test_somebody_elses_wrapper_is_called_and_kept(monkeypatch):
    seen = []
    monkeypatch.setattr(nn.Module, "__call__", theirs := lambda self, x: seen.append(x) or TORCHS_CALL(self, x))
    with gp.profile() as run:
        nn.Identity()(1)
    assert (seen, run.layers.calls.item(), nn.Module.__call__) == ([1], 1, theirs)


def test_symbolic_and_jit_tracing_make_the_same_graphs():
    model, graphs = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.ReLU())), []
    for block in (contextlib.nullcontext(), gp.profile()):
        with block:
            traced = torch.jit.trace(model, batch(), check_trace=False)
            graphs.append((torch.fx.symbolic_trace(model).code, [n.kind() for n in traced.graph.nodes()]))
    assert graphs[0] == graphs[1]


class Fails(nn.Module):
    def forward(self, x):
        raise ValueError


def fail_in_backward():
    x = batch()
    x.register_hook(Fails())
    nn.Tanh()(x).sum().backward()


@pytest.mark.parametrize("ops", [False, True])
@pytest.mark.parametrize(
    "fail",
    [
        lambda: nn.Sequential(nn.Sequential(Fails()))(1),
        fail_in_backward,
        lambda: torch.optim.SGD([batch()]).step(lambda: Fails()(1)),
        lambda: next(iter(torch.utils.data.DataLoader([1], collate_fn=Fails()))),
    ],
)
def test_our_frames_stay_out_of_tracebacks(fail, ops):
    with pytest.raises(ValueError) as caught:
        gp.profile(ops=ops)(fail)()
    files = [frame.filename for frame in traceback.extract_tb(caught.tb)]
    assert files[-1] == __file__ and not [name for name in files if name.startswith(str(ROOT / "greenprof"))]


def test_a_recursive_model_gets_at_least_as_deep():
    class Bottomless(nn.Module):
        def forward(self, depth):
            depths.append(depth)
            self(depth + 1)

    deepest = []
    for block in (contextlib.nullcontext(), gp.profile()):
        depths = []
        with block, contextlib.suppress(RecursionError):
            Bottomless()(0)
        deepest.append(depths[-1])
    assert deepest[1] >= deepest[0]


@pytest.mark.slow
def test_export_and_compile_make_the_graphs_that_they_make_unprofiled():
    """In a new process, so that dynamo is first imported inside the block, by making an optimizer."""
    printed = run_python("""
        import contextlib, sys, torch, greenprof as gp
        from torch import nn
        class Broken(nn.Linear):
            def forward(self, x):
                x = super().forward(x)
                torch._dynamo.graph_break()
                return x + 1
        x, original = torch.ones(2, 4), nn.Module.__call__
        for block in (gp.profile, contextlib.nullcontext, gp.profile):
            model, graphs = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), []
            with block() as run:
                torch.optim.SGD(model.parameters())
                programs = [torch.export.export(model, (x,), strict=strict) for strict in (True, False)]
                model(x)
                torch._dynamo.reset()
                record = lambda graph, inputs: graphs.append(len(graph.graph.nodes)) or graph
                torch.compile(nn.Sequential(Broken(4, 4), Broken(4, 4)), backend=record)(x)
            assert not run or run.layers.calls[0] == 1, run.layers
            assert torch._dynamo.utils.unpatched_nn_module_call is nn.Module.__call__ is original
            print([len(program.graph.nodes) for program in programs], graphs)
        assert not any("greenprof" in type(finder).__module__ for finder in sys.meta_path)
    """)
    assert len(set(printed.splitlines())) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_compiled_training_step_is_not_compiled_again_for_each_profile():
    model, compiled = nn.Linear(4, 4), []
    optimizer = torch.optim.SGD(model.parameters())

    @torch.compile(backend="eager")
    def step(x):
        model(x).sum().backward()
        optimizer.step()

    with torch._dynamo.convert_frame.register_bytecode_hook(lambda code, _: compiled.append(code.co_filename)):
        counts = []
        for _ in range(3):
            with gp.profile():
                step(batch())
            counts.append(len(compiled))
    torch._dynamo.reset()
    assert counts[0] == counts[-1] > 0
    assert not [name for name in compiled if name.startswith(str(ROOT / "greenprof"))]


def test_a_missing_private_name_costs_one_figure_and_says_which(work, monkeypatch):
    monkeypatch.delattr(torch.autograd, "_get_sequence_nr")
    with gp.profile() as run:
        Timed(work, 1)(batch()).sum().backward()
    assert (run.forward_s, run.backward_s, by_layer(run).backward_s.isna().all()) == (1, 2, True)
    assert "backward time and saved bytes per layer are unknown" in run.notes[0]


def test_this_torch_has_every_private_name_and_only_one_file_spells_them():
    assert compat.missing() == []
    private = re.compile(r"\btorch(\.\w+)*\._(?!_)|\.(_modules|_parameters|_orig_mod|_cdata|_schema|_\w*call_impl)\b")
    assert [path.name for path in (ROOT / "greenprof").rglob("*.py") if private.search(path.read_text())] == [
        "compat.py"
    ]
