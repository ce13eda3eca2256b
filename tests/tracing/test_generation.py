"""Tokens, their times and the KV cache, in profiles and benchmarks. A pass takes 1 s for each position in it."""

import functools
import threading

import pytest
import torch
import transformers

import greenprof as gp
from tests.support.basics import run_python
from tests.support.language_models import LAYERS, WIDTH, charge, gpt2, prompt, t5

POSITION_BYTES = LAYERS * 2 * WIDTH * 4  # a key and a value in each layer


@pytest.fixture
def model(work):
    model = gpt2()
    charge(work, model.transformer.ln_f, lambda hidden: hidden.shape[1])
    return model


class Captioner(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *args, **kwargs):
        return self.model.generate(*args, **kwargs)


def in_a_thread(function, *args, **kwargs):
    thread = threading.Thread(target=function, args=args, kwargs=kwargs)
    thread.start()
    thread.join()


WAYS = {
    "bound before": lambda model: model.generate,
    "lambda": lambda model: lambda *args, **kwargs: model.generate(*args, **kwargs),
    "inside a module": Captioner,
    "in a thread": lambda model: functools.partial(in_a_thread, model.generate),
    "sampling": lambda model: functools.partial(model.generate, do_sample=True),
}


@pytest.mark.parametrize("way", WAYS)
def test_however_generate_is_called(model, way):
    generate = functools.partial(WAYS[way](model), prompt(rows=3), max_new_tokens=5)
    with gp.profile() as run:
        generate()
        generate()
    assert list(zip(run.steps.kind, run.steps.wall_s, strict=True)) == ([("prefill", 6)] + [("decode", 1)] * 4) * 2
    assert (run.tokens, run.prefill_s, run.decode_s, run.step_s) == (30, 12, 8, 1)
    benchmark = gp.benchmark(generate, warmup=1, iterations=2)
    assert (benchmark.tokens, benchmark.prefill_s, benchmark.decode_s) == (15, 6, 4)
    for result in (run, benchmark):
        assert (result.first_token_s, result.inter_token_s, result.tokens_per_s) == (6, 1, 1.5)
        assert result.kv_cache_bytes == 3 * (6 + 4) * POSITION_BYTES


def test_an_encoder_is_part_of_the_prefill_and_its_keys_are_in_the_cache(work):
    model = t5()
    charge(work, model.encoder.final_layer_norm, 10)
    charge(work, model.decoder.final_layer_norm, 1)
    with gp.profile() as run:
        model.generate(prompt(), max_new_tokens=4)
    assert (run.first_token_s, run.tokens, list(run.steps.kind)) == (11, 4, ["prefill"] + ["decode"] * 3)
    assert run.kv_cache_bytes == (6 + 4) * POSITION_BYTES


def test_a_sequence_that_has_ended_makes_no_tokens(model):
    def first_row_ends_early(tokens, scores, **_):
        return torch.tensor([tokens.shape[1] >= 8, False])

    with gp.profile() as run:
        criteria = transformers.StoppingCriteriaList([first_row_ends_early])
        model.generate(prompt(rows=2), max_new_tokens=5, stopping_criteria=criteria)
    assert run.tokens == 2 + 5


def test_beams_count_the_tokens_that_are_returned_and_the_cache_of_all(model):
    with gp.profile() as run:
        model.generate(prompt(rows=2), max_new_tokens=5, num_beams=3)
    assert (run.tokens, run.kv_cache_bytes) == (2 * 5, 2 * 3 * (6 + 4) * POSITION_BYTES)


def test_an_assistants_drafts_are_not_tokens(model):
    assistant = gpt2()
    assistant.generation_config.assistant_confidence_threshold = 0
    with gp.profile() as run:
        tokens = model.generate(prompt(), max_new_tokens=30, assistant_model=assistant)
    assert run.tokens == tokens.shape[1] - 6 == 30
    assert list(run.steps.kind).count("prefill") == 1 and len(run.steps) < 30 and "eval" not in set(run.steps.kind)


def test_energy_per_token_leaves_out_the_rest_of_the_cell(powercap, clock):
    model, zone = gpt2(), powercap.zone("intel-rapl:0", "package-0")
    charge(clock, model.transformer.ln_f, 0.2)
    with gp.profile() as run:
        with powercap.drawing({zone: 5}):
            clock.sleep(1)
        with powercap.drawing({zone: 50}):
            model.generate(prompt(), max_new_tokens=10)
    assert run.energy_per_token_j == pytest.approx(50 * 0.2, rel=0.05)
    assert run.summary.source["energy_per_token_j"] == "attributed"


def test_it_changes_no_token_no_error_and_no_class(model):
    before = dict(vars(transformers.GenerationMixin)), dict(vars(transformers.StoppingCriteriaList))
    expected = model.generate(prompt(), max_new_tokens=4)
    with gp.profile() as run:
        with pytest.raises(ValueError, match="not used by the model"):
            model.generate(prompt(), no_such_option=1)
        assert torch.equal(model.generate(prompt(), max_new_tokens=4), expected)
    assert (run.tokens, run.first_token_s, run.notes) == (4, 6, [])
    assert before == (dict(vars(transformers.GenerationMixin)), dict(vars(transformers.StoppingCriteriaList)))


@pytest.mark.slow
def test_transformers_may_be_imported_inside_the_block():
    script = """
        import greenprof as gp
        with gp.profile() as run:
            import torch, transformers
            config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9, eos_token_id=None)
            transformers.GPT2LMHeadModel(config).generate(torch.ones(1, 2, dtype=int), max_new_tokens=3)
        print(run.tokens)
    """
    assert run_python(script) == "3"
