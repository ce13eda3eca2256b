"""The code that `optimize` prints runs as pasted, changes nothing, and gives what `transform` gives."""

import functools

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof.analysis.output_error import outputs_of
from greenprof.runtimes.recipes import printed_code
from greenprof.runtimes.registry import examples_for
from tests.support.language_models import bert, llama, prompt

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
IMAGES = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 16)).train()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def pasted(model, inputs, recipe):
    book = examples_for(model, inputs).recipes()
    changed, names = book.apply(recipe), {"model": model, "inputs": inputs}
    exec(printed_code.pasted(book.code(recipe), "model", "inputs"), names)
    assert names["model"] is model and names["inputs"] is inputs
    assert {name for name in names if name[0] != "_"} == {"model", "inputs", "build_fast", "fast"}
    return names["fast"], changed


def assert_alike(first, second, tolerance=1e-4):
    for ours, theirs in zip(outputs_of(first), outputs_of(second), strict=True):
        np.testing.assert_allclose(ours.values, theirs.values, atol=tolerance)


RECIPES = "original fp32 bf16 fp16 channels_last+threads=1 int8 torchao_int8 prune onnx onnx+int8 onnx+static_int8"


@pytest.mark.parametrize("recipe", [*RECIPES.split(), "fp16+onnx+threads=1", "compile"])
def test_every_recipe_for_a_module(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    model, images = network(), IMAGES.clone()
    fast, changed = pasted(model, images, recipe)
    assert torch.equal(images, IMAGES) and model.training and not list(tmp_path.iterdir())
    assert all(map(torch.equal, model.parameters(), network().parameters()))
    with torch.inference_mode():
        assert_alike(fast(IMAGES.clone()), changed(IMAGES.clone()))
        assert fast(torch.ones(7, 3, 8, 8)).shape == (7, 16)


def test_inputs_that_came_out_of_another_model():
    model = nn.Linear(4, 4)
    features = model(torch.ones(2, 4))
    assert_alike(pasted(model, features, "onnx")[0](features), model(features))


@pytest.mark.parametrize("recipe", ["bf16", "onnx+static_int8"])
def test_several_mappings_with_a_setting(recipe):
    batches = [
        {"input_ids": prompt(2, n), "attention_mask": torch.ones(2, n).long(), "use_cache": False} for n in (5, 7, 9)
    ]
    fast, changed = pasted(bert().eval(), batches, recipe)
    assert_alike(fast(**batches[1]), changed(**batches[1]))
    assert type(fast(**batches[1])) is type(changed(**batches[1]))


@pytest.mark.parametrize("inputs", [(1, 3, 8, 8), (IMAGES,), IMAGES.numpy(), {"input": (1, 3, 8, 8)}])
def test_each_form_of_inputs(inputs):
    fast, _ = pasted(network(), inputs, "onnx+static_int8")
    assert (fast(input=IMAGES) if isinstance(inputs, dict) else fast(IMAGES)).shape == (1, 16)


@pytest.mark.parametrize("recipe", ["original", "threads=1", "int8", "static_int8"])
def test_every_recipe_for_an_onnx_file_or_session(recipe, tmp_path):
    torch.onnx.export(network().eval(), (IMAGES.clone(),), "model.onnx", input_names=["x"], dynamo=False)
    before = (tmp_path / "model.onnx").read_bytes()
    for model, inputs in [("model.onnx", IMAGES), (onnxruntime.InferenceSession(before), {"x": IMAGES.numpy()})]:
        fast, changed = pasted(model, inputs, recipe)
        assert_alike(fast.run(None, {"x": IMAGES.numpy()}), changed.run(None, {"x": IMAGES.numpy()}))
    assert pasted("model.onnx", None, recipe)[0].run(None, {"x": IMAGES.numpy()})[0].shape == (1, 16)
    assert (tmp_path / "model.onnx").read_bytes() == before


def test_generation_is_judged_on_its_tokens_and_every_winner_can_generate():
    model, inputs = llama(eos_token_id=None).eval(), {"input_ids": prompt()}
    generate = functools.partial(model.generate, max_new_tokens=8)
    result = gp.optimize(generate, inputs, recipes=["threads=1", "prune=0.9", "int8", "onnx"], iterations=6)
    table = result.table
    assert (table.top1_agreement["threads=1"], table.acceptable["prune=0.9"]) == (1, False)
    assert "cannot generate" in table.reason["onnx"] and result.results["int8"].tokens == 8
    for recipe in ("threads=1", "prune=0.9", "int8"):
        exec(table.code[recipe], names := {"generate": generate})
        assert torch.equal(names["fast"](**inputs), gp.transform(generate, recipe, inputs)(**inputs))
    assert not any("onnx" in name for name in examples_for(generate, inputs).recipes().usual())
    assert any("one forward pass" in note for note in gp.optimize(model, inputs, recipes=[], iterations=2).notes)


def test_the_code_uses_the_callers_own_words_and_assigns_none_of_them():
    fast, batch = {"net": nn.Linear(4, 4)}, torch.ones(2, 4)
    code = gp.optimize(fast["net"], inputs=batch[:1], recipes=["onnx"], iterations=2).table.code["onnx"]
    assert code.endswith("fast_2 = build_fast(fast['net'], batch[:1])\n")
    exec(code, names := {"fast": fast, "batch": batch, "model": None})
    assert (names["fast"], names["batch"], names["model"]) == (fast, batch, None)
    assert_alike(names["fast_2"](batch), fast["net"](batch))


def test_the_code_quotes_no_text_and_makes_no_model_again():
    def load(_):
        return nn.Linear(4, 4)

    result = gp.optimize(load("hf_secret"), torch.ones(2, 4), recipes=["int8"], iterations=2)
    assert result.table.code["int8"].endswith("fast = build_fast(YOUR_MODEL)\n") and "secret" not in str(
        result.to_dict()
    )


def test_an_onnx_recipe_has_torchs_number_of_threads():
    torch.set_num_threads(1)
    counts = [
        gp.transform(nn.Linear(4, 4), recipe, (2, 4)).session.get_session_options().intra_op_num_threads
        for recipe in ("onnx", "onnx+threads=2")
    ]
    assert counts == [1, 2]
