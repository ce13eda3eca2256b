"""Repeated modules, summed, and the headline that is made of them."""

import pytest
import torch
from torch import nn

import greenprof as gp
from greenprof.views.pages.registry import page_of
from tests.support.basics import RELEASED
from tests.support.language_models import WIDTH, bert, charge, gpt2, prompt, t5
from tests.support.simulated_work import Timed, batch


def test_a_block_sums_its_copies_and_their_children(work):
    model = Timed(work, 1, *(Timed(work, 2, Timed(work, 3)) for _ in range(4)))
    with gp.profile() as run:
        model(batch()).sum().backward()
        model(batch())
    rows = run.blocks[["block", "copies", "calls", "total_s", "backward_s"]].values.tolist()
    assert rows == [["parts.*", 4, 8, 40, 40], ["parts.*.parts.*", 4, 8, 24, 24]]
    assert run.to_csv(table="blocks").startswith("model,block,type,copies,calls,total_s,backward_s,params")


def test_the_parts_of_a_transformer_lead_the_headline(work):
    model = gpt2()
    for block in model.transformer.h:
        for layer, cost in [(block.attn.c_attn, 10), (block.attn.c_proj, 5), (block.mlp.c_fc, 20), (block.ln_2, 5)]:
            charge(work, layer, cost)
    charge(work, model.lm_head, 20)
    with gp.profile() as run, torch.no_grad():
        model(prompt())
    for result in (run, gp.benchmark(model, prompt(), warmup=1, iterations=1)):
        mlp = result.blocks.set_index("block").loc["transformer.h.*.mlp"]
        assert (mlp.type, mlp.total_s, mlp.params) == ("GPT2MLP", 40, 2 * (8 * WIDTH**2 + 5 * WIDTH))
        assert (
            page_of(result).sentences().startswith("The MLP takes 40.0% of the time, attention 30.0%, `lm_head` 20.0%.")
        )


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2, enable_nested_tensor=False)


@pytest.mark.parametrize(
    ("make", "inputs", "attention", "mlp"),
    [
        (
            bert,
            {"input_ids": prompt()},
            ["self.query", "attention.output.dense"],
            ["intermediate.dense", "0.output.dense"],
        ),
        (
            t5,
            {"input_ids": prompt(), "labels": prompt()},
            ["SelfAttention.q", "EncDecAttention.k"],
            ["DenseReluDense.wo"],
        ),
        (encoder, {"src": torch.ones(3, 1, 8)}, ["self_attn"], ["linear1", "linear2"]),
    ],
)
def test_attention_and_mlp_are_found_however_a_model_names_them(work, make, inputs, attention, mlp):
    model, truth = make(), {"Attention": 0, "MLP": 0}
    for path, layer in model.named_modules():
        for part, endings in [("Attention", attention), ("MLP", mlp)]:
            if path.endswith(tuple(endings)):
                charge(work, layer, 1)
                truth[part] += 1
    with gp.profile() as run:
        model(**inputs)
    assert {part.name: part.value for part in page_of(run).picture.parts} == truth


def test_blocks_without_named_parts_stand_beside_the_costliest_type(work):
    class Residual(nn.Sequential):
        pass

    model = nn.Sequential(Timed(work, 1), *(Residual(Timed(work, 3), nn.ReLU()) for _ in range(3)))
    with gp.profile() as run, torch.no_grad():
        model(batch())
    assert (
        page_of(run)
        .sentences()
        .startswith("The 3 Residual blocks take 90.0% of the time, and the 4 Timed layers 100%.")
    )


def test_a_file_from_before_blocks_has_the_new_frames():
    run = gp.load(RELEASED / "run-format-1.json")
    assert run.steps.empty and run.functions.empty and run.step_s is None
    assert {"block", "copies"} <= set(run.blocks.columns)
