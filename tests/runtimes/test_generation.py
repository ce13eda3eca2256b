"""Times per token, from a generator or from `generate`."""

import pytest
import torch

import greenprof as gp
from tests.support.basics import by_layer


def test_a_generator_gives_token_times(powercap, clock):
    zone = powercap.zone("intel-rapl:0", "package-0")

    def generate():
        for delay in (0.05, 0.005, 0.005, 0.005):
            clock.sleep(delay)
            zone.add(3)
            yield "token"

    result = gp.benchmark(generate, iterations=4)
    assert (result.first_token_s, result.inter_token_s) == pytest.approx((0.05, 0.005))
    assert result.tokens_per_s == pytest.approx(4 / 0.065)
    assert result.energy_per_token_j == pytest.approx(3)


@pytest.mark.pretrained
def test_transformers_generate():
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    inputs = {"input_ids": torch.ones(2, 4, dtype=int), "max_new_tokens": 5, "min_new_tokens": 5, "pad_token_id": 0}
    result = gp.benchmark(model.generate, inputs, warmup=1, iterations=2)
    assert result.tokens_per_s == pytest.approx(2 * 5 / result.mean_s, rel=0.1)
    assert by_layer(result).calls["lm_head"] == 5
