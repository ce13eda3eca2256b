"""Run.layers: every module called, by its path, with nothing changed and nothing held."""

import contextlib
import copy
import dataclasses
import gc
import threading
import time
import tracemalloc
import warnings
import weakref

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import greenprof as gp
import greenprof._util.threads
from greenprof._util import clocks
from greenprof.tracing import hot_path
from greenprof.tracing.modules import call_tree
from tests.support.basics import by_layer, linux_only, run_python

X = torch.ones(2, 4)
TORCHS_CALL = nn.Module.__call__


class Work(nn.Module):
    """Takes `cost` on the test's clock, then calls its children."""

    now = 0.0

    def __init__(self, cost, *parts, error=None):
        super().__init__()
        self.cost, self.error, self.parts = cost, error, nn.ModuleList(parts)

    def forward(self, x):
        Work.now += self.cost
        for part in self.parts:
            x = part(x)
        if self.error:
            raise self.error()
        return x


class Returns(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = [value]

    def forward(self, *args, **kwargs):
        return self.value[0]


@pytest.fixture
def work_clock(monkeypatch):
    """Only `Work` moves the clock, so its times are exact."""
    monkeypatch.setattr(clocks.current, "now", lambda: Work.now)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))


def is_patched():
    return nn.Module.__call__ is not TORCHS_CALL


def test_rows_have_paths_sizes_and_shapes():
    model = mlp()
    with gp.profile() as run:
        model(X)
        model(torch.ones(5, 4))
    columns = ["model", "layer", "type", "depth", "calls", "params", "total_params", "output_shape", "output_bytes"]
    assert run.layers[columns].values.tolist() == [
        ["model", "", "Sequential", 0, 2, 0, 67, (5, 3), 60],
        ["model", "0", "Linear", 1, 2, 4 * 8 + 8, 40, (5, 8), 160],
        ["model", "1", "ReLU", 1, 2, 0, 0, (5, 8), 160],
        ["model", "2", "Linear", 1, 2, 8 * 3 + 3, 27, (5, 3), 60],
    ]
    assert run.system["torch_threads"] == torch.get_num_threads()


def test_work_between_children_is_the_parents_and_a_shared_module_is_charged_to_each_caller(work_clock):
    shared = Work(1)
    model = Work(100, Work(10, shared, shared), Work(20, shared, shared, shared))
    with gp.profile() as run:
        model(X)
    assert run.layers[["layer", "calls", "total_s", "self_s"]].values.tolist() == [
        ["", 1, 135, 100],
        ["parts.0", 1, 12, 10],
        ["parts.0.parts.0", 2, 2, 2],
        ["parts.1", 1, 23, 20],
        ["parts.1.parts.0", 3, 3, 3],
    ]


def test_self_times_and_outside_time_add_up_to_the_wall_time():
    model = mlp()
    with gp.profile() as run:
        time.sleep(0.05)
        model(X)
    assert run.outside_s >= 0.05
    assert run.layers.self_s.sum() + run.outside_s == pytest.approx(run.wall_s, abs=1e-9)


def test_a_module_that_calls_itself_is_not_timed_twice(work_clock):
    class Countdown(nn.Module):
        def forward(self, n):
            Work.now += 1
            return self(n - 1) if n else X

    with gp.profile() as run:
        Countdown()(3)
    assert run.layers[["calls", "total_s", "self_s"]].values.tolist() == [[4, 4, 4]]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_after_a_forward_pass_raises_later_times_are_right(work_clock, error):
    failing, model = Work(1, Work(2), Work(0, error=error)), Work(10, Work(20))
    with gp.profile() as run:
        with contextlib.suppress(error):
            failing(X)
        Work.now += 1000
        model(X)
    assert run.layers.groupby("model").total_s.max().to_dict() == {"failing": 3, "model": 30}
    assert not is_patched()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_block_that_raises_keeps_its_layers_and_leaves_no_hook(error):
    model = Work(0, nn.ReLU(), Work(0, error=error))
    with pytest.raises(error), gp.profile() as run:
        model(X)
    assert list(run.layers.calls) == [1, 1, 1]
    assert not is_patched()


def test_profiling_changes_nothing():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU(inplace=True))
    outcomes = []
    for block in (contextlib.nullcontext(), gp.profile()):
        twin = copy.deepcopy(model)
        torch.manual_seed(0)
        with block:
            (output := twin(X)).sum().backward()
        attributes = [sorted(vars(module)) for module in twin.modules()]
        outcomes.append((attributes, [output, twin[0].weight.grad, torch.get_rng_state()]))
        model.load_state_dict(twin.state_dict(), strict=True)
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in twin.modules())
    assert outcomes[0][0] == outcomes[1][0]
    torch.testing.assert_close(outcomes[0][1], outcomes[1][1], rtol=0, atol=0)


def test_neither_the_tracer_nor_the_result_keeps_a_model_or_tensor_alive():
    gc.disable()
    try:
        with gp.profile() as run:
            model, batch = mlp(), torch.ones(2, 4)
            output = model(batch)
            references = [weakref.ref(item) for item in (model, batch, output)]
            del model, batch, output
            alive = [reference() for reference in references]
    finally:
        gc.enable()
    assert alive == [None] * 3
    assert len(run.layers) == 4


@dataclasses.dataclass
class Pair:
    first: object
    second: object


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "size", "shape"),
    [
        (lambda: None, None, None),
        (lambda: "text", None, None),
        (lambda: {"a": None, "b": X, "again": X}, 32, (2, 4)),
        (lambda: Pair([(X,)], torch.ones(3, dtype=torch.int64)), 32 + 24, (2, 4)),
        (lambda: torch.eye(3).to_sparse(), 3 * (4 + 2 * 8), (3, 3)),
        (lambda: torch.eye(3).to_sparse_csr(), 3 * 4 + 3 * 8 + 4 * 8, (3, 3)),
        (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), 20, None),
        (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged), 20, None),
        (lambda: torch.tensor(1.0), 4, ()),
    ],
)
def test_any_output_is_traced(make, size, shape):
    value = make()
    with gp.profile() as run:
        assert Returns(value)(x={"k": X}, mask=None) is value
    row = run.to_dict()["layers"][0]
    assert (row["output_bytes"], row["output_shape"], run.notes) == (size, shape, [])


def test_a_model_entered_through_another_method_keeps_its_paths():
    class Coder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = mlp()

        def encode(self, x):
            return self.encoder(x)

    coder = Coder()
    for call in (lambda: coder.encode(X), lambda: coder.encoder(X)):
        with gp.profile() as run:
            call()
        assert list(run.layers.layer) == ["encoder", "encoder.0", "encoder.1", "encoder.2"]
        assert set(run.layers.model) == {"coder"}


def test_layers_called_in_a_loop_keep_their_paths():
    model = mlp()
    with gp.profile() as run:
        x = X
        for layer in model:
            x = layer(x)
    assert run.layers[["model", "layer"]].values.tolist() == [["model", "0"], ["model", "1"], ["model", "2"]]


def test_several_models_are_told_apart_by_their_variables():
    teacher, student, zoo = mlp(), mlp(), {"small": mlp()}
    with gp.profile() as run:
        for model in (teacher, student, zoo["small"]):
            model(X)
        mlp()(X)
        mlp()(X)
    assert list(run.layers.model.unique()) == ["teacher", "student", "zoo['small']", "Sequential", "Sequential #2"]


def test_parameters_are_counted_once_wherever_they_are_kept():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.lazy = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False), nn.LazyLinear(4)
            self.b.weight = self.a.weight
            self.attention = nn.MultiheadAttention(4, 1)  # never calls its out_proj

        def forward(self, x):
            x = self.lazy(self.b(self.a(x)))
            return self.attention(x, x, x)

    with gp.profile() as run:
        Tied()(X)
    assert by_layer(run).params.to_dict() == {"": 0, "a": 16, "b": 0, "lazy": 20, "attention": 4 * 20}
    assert by_layer(run).total_params[""] == 116


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [mlp, lambda: nn.Sequential(nn.LSTM(4, 5))])
def test_packed_weights_are_counted(make):
    model = make()
    packed = torch.ao.quantization.quantize_dynamic(model)
    with gp.profile() as run:
        packed(X[None])
    assert run.layers.params.sum() == sum(p.numel() for p in model.parameters())


def test_blocks_see_every_thread_and_each_other():
    model, barrier = mlp(), threading.Barrier(4)

    def work():
        barrier.wait()
        for _ in range(200):
            model(X)

    threads = [threading.Thread(target=work) for _ in range(4)]
    with gp.profile() as outer, gp.profile() as inner:
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    for run in (outer, inner):
        assert list(run.layers.calls) == [800] * 4
        assert 0 <= run.outside_s < run.wall_s


def test_a_call_may_be_seen_at_one_end_only():
    block, seen = gp.profile(), []

    class Switch(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.ReLU()

        def forward(self, action):
            self.inner(X)
            seen.append(action())
            return self.inner(X)

    switch = Switch()
    with gp.profile():
        switch(block.__enter__)
        switch(lambda: block.__exit__(None, None, None))
    assert by_layer(seen[0]).calls["inner"] == 2
    assert (seen[0].layers.total_s <= seen[0].wall_s).all()


@pytest.mark.slow
def test_memory_does_not_grow_with_calls(monkeypatch, clock):
    """The clock stands still, since the samples of the stack grow with time."""
    monkeypatch.setattr("greenprof.tracing.steps.table._BATCH", 500)  # steps wait in a buffer of this length

    class MakesModules(nn.Module):
        def forward(self, x):
            return nn.Identity()(x)

    def growth(calls):
        before = tracemalloc.get_traced_memory()[0]
        for _ in range(calls):
            model(X)
            nn.Tanh()(X)
        return tracemalloc.get_traced_memory()[0] - before

    model = MakesModules()
    tracemalloc.start()
    try:
        with gp.profile(layers="exact") as run:
            growth(hot_path.MOST_SPANS)  # fills the bounded log of single calls
            grown = growth(3000)
    finally:
        tracemalloc.stop()
    assert run.layers[["model", "layer", "calls"]].values.tolist() == [
        ["model", "", 7000],
        ["model", "<Identity>", 7000],
        ["Tanh", "", 7000],
    ]
    assert grown < 3000 * 50


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("freeze", [torch.jit.script, lambda model: torch.jit.trace(model, X)])
def test_a_scripted_model_is_one_row(freeze):
    scripted = freeze(mlp())
    with gp.profile() as run:
        scripted(X)
    assert run.layers[["model", "type", "params"]].values.tolist() == [["scripted", "Sequential (scripted)", 67]]


class Breaks(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = mlp(), nn.Linear(3, 3)

    def forward(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        return self.second(x)


@pytest.mark.parametrize(("make", "fullgraph"), [(mlp, True), (Breaks, False)])
@pytest.mark.parametrize("warm", [True, False])
def test_a_compiled_model_is_one_row_with_the_same_graphs_and_no_warning(make, fullgraph, warm):
    def compile_counting():
        torch._dynamo.reset()
        graphs = []
        backend = lambda graph, inputs: graphs.append(len(graph.graph.nodes)) or graph  # noqa: E731
        return torch.compile(make(), backend=backend, fullgraph=fullgraph), graphs

    plain, expected = compile_counting()
    plain(X)
    compiled, graphs = compile_counting()
    if warm:
        compiled(X)
    for _ in range(3):
        with warnings.catch_warnings(record=True) as caught, gp.profile() as run:
            compiled(X)
            compiled(X)
        assert [str(warning.message) for warning in caught if "hook" in str(warning.message)] == []
        assert run.layers[["model", "calls"]].values.tolist() == [["compiled", 2]]
    assert run.layers.type[0].endswith("(compiled)")
    assert graphs == expected


def test_a_model_compiled_in_place_is_one_row():
    torch._dynamo.reset()
    model = Breaks()
    model.compile(backend="eager")
    with gp.profile() as run:
        model(X)
        model(X)
    assert run.layers[["model", "type", "calls"]].values.tolist() == [["model", "Breaks (compiled)", 2]]


def test_the_encoder_fast_path_stays_on():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with gp.profile() as run, torch.no_grad():
        layer(torch.ones(1, 3, 8))
    assert list(run.layers.type) == ["TransformerEncoderLayer"]


class Probe(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        nn.ReLU()(X)
        return int(is_patched())


@linux_only
def test_forked_workers_carry_no_hook():
    with gp.profile() as run:
        found = list(torch.utils.data.DataLoader(Probe(), num_workers=2, timeout=60))
    assert found == [0] * 4
    assert run.children_cpu_s > 0


@pytest.mark.slow
def test_torch_may_be_first_imported_inside_the_block():
    printed = run_python("""
        import sys
        import greenprof as gp
        finders = list(sys.meta_path)
        with gp.profile():
            pass
        assert sys.meta_path == finders
        with gp.profile() as run:
            import torch
            net = torch.nn.Sequential(torch.nn.Linear(2, 2))
            net(torch.ones(2))
        print(run.layers[["model", "layer"]].values.tolist(), torch.cuda.is_initialized())
    """)
    assert printed == "[['net', ''], ['net', '0']] False"


def test_without_layers_nothing_is_traced():
    with gp.profile(layers=False) as run:
        assert not is_patched()
        mlp()(X)
    assert (len(run.layers), run.outside_s) == (0, None)


def test_a_fault_in_tracing_costs_figures_and_not_the_work(monkeypatch):
    monkeypatch.setattr(call_tree.CallSite, "add_output", lambda *_: 1 / 0)
    with gp.profile() as run:
        assert mlp()(X).shape == (2, 3)
    assert "ZeroDivisionError" in run.notes[0]


def test_a_model_whose_class_holds_it_is_not_kept_alive():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))  # this gives the layer a class of its own
    with gp.profile() as run:
        model(X)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None and run.layers.calls[0] == 1


def test_layers_that_were_expected_and_never_called_have_no_row_and_no_say():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.unused = nn.LSTM(4, 4)  # it would put the batch on the second axis
            self.body = nn.Sequential(nn.Sequential(nn.Linear(4, 3)))

        def forward(self, x):
            return self.body[0](x)

    model = Model().eval()
    with gp.profile() as run, torch.no_grad():
        for _ in range(3):
            model(torch.ones(2, 5, 4))
    assert by_layer(run).calls.to_dict() == {"": 3, "body.0": 3, "body.0.0": 3}
    assert set(run.steps.samples) == {2} and run.layers.params.sum() == sum(p.numel() for p in model.parameters())


def test_the_largest_of_a_layers_tuples_is_kept():
    class Pair(nn.Module):
        def forward(self, x):
            return x, None, x + 1

    model = nn.Sequential(Pair())
    with gp.profile() as run:
        for rows in (2, 1, 3, 2):
            model(torch.ones(rows, 4))
    assert (run.layers.output_bytes[1], run.layers.output_shape[1]) == (2 * 3 * 4 * 4, (3, 4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("has_run", [False, True])
def test_a_forward_pass_may_trace_one_of_its_layers(has_run):
    class Model(nn.Sequential):
        def forward(self, x):
            x = self[0](self[1](x) if has_run else x)
            return torch.jit.trace(self[1], x)(x)

    model = Model(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    with gp.profile():
        output = model(X)
    assert torch.equal(output, model(X))


def test_a_checkpoint_repeats_a_shared_layer_under_the_parent_that_called_it():
    class Holder(nn.Sequential):
        def forward(self, x):
            return self[1](x)

    class Model(nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(lambda x: self[0](self[1](x)), x, use_reentrant=False)

    shared = nn.Linear(4, 4)
    model = Model(Holder(shared, nn.Linear(4, 4)), shared)
    with gp.profile() as run:
        model(X).sum().backward()
    assert "0.0" not in by_layer(run).index and by_layer(run).loc["1", ["calls", "params"]].tolist() == [2, 20]


def test_the_batch_axis_follows_from_the_first_layer_that_is_called():
    class Model(nn.Sequential):
        def forward(self, x):
            return self[0](self[1](x)[0][-1:])

    model = Model(nn.LSTM(4, 4), nn.LSTM(4, 4)).eval()
    with gp.profile() as run, torch.no_grad():
        for _ in range(3):
            model(torch.ones(7, 3, 4))
    assert set(run.steps.samples) == {3}
