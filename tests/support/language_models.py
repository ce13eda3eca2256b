"""Tiny transformers with random weights, whose sizes make their counts easy to work out."""

import torch
import transformers

LAYERS, WIDTH, HEADS, VOCABULARY = 2, 16, 2, 50


def gpt2(**settings):
    torch.manual_seed(0)
    sizes = {"n_layer": LAYERS, "n_embd": WIDTH, "n_head": HEADS, "vocab_size": VOCABULARY} | settings
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=None, pad_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def t5():
    torch.manual_seed(0)
    config = transformers.T5Config(
        num_layers=LAYERS,
        d_model=WIDTH,
        d_kv=WIDTH // HEADS,
        num_heads=HEADS,
        d_ff=32,
        vocab_size=VOCABULARY,
        decoder_start_token_id=0,
        eos_token_id=None,
    )
    return transformers.T5ForConditionalGeneration(config).eval()


def bert(**settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "vocab_size": VOCABULARY} | settings
    return transformers.BertModel(transformers.BertConfig(num_hidden_layers=LAYERS, num_attention_heads=HEADS, **sizes))


def prompt(rows=1, length=6):
    return torch.arange(1, length + 1).repeat(rows, 1)


def charge(clock, layer, cost):
    """Each call of the layer takes `cost`, which may be a function of its first input."""
    layer.register_forward_pre_hook(lambda _, args: clock.sleep(cost(args[0]) if callable(cost) else cost))


def llama(**settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": LAYERS, "vocab_size": 500} | settings
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**{"num_attention_heads": 4} | sizes))


def labelled(rows=4, length=64):
    tokens = prompt(rows, length) % (VOCABULARY - 1) + 1
    return {"input_ids": tokens, "labels": tokens}
