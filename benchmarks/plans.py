"""Do plans agree with published runs on real GPUs, and how long does one take?

The records in plans.csv were measured by the authors of xMem (MIT licence) and of peft (Apache 2.0). Each row gives its
source. xMem's are the card's used memory, with the CUDA context, and peft's are what torch reserved.
"""

import csv
import importlib
import json
import statistics
import sys
from pathlib import Path

import peft
import torch
import transformers
from harness import Targets, seconds

import greenprof as gp
from greenprof.memory.planning import limits

# Only its networks are needed. PyPI's build is for CUDA, and beside a CPU torch it would break transformers' imports.
sys.path.append(str(Path(__file__).parents[1] / ".envs" / "torchvision"))
for operator in ("nms", "qnms"):
    torch.library.define(f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")

NETWORKS = {"ConvNeXtTiny": "convnext_tiny", "MnasNet": "mnasnet1_0", "MobileNetV3Large": "mobilenet_v3_large"}
LLAMA_3B = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "num_attention_heads": 24}
LLAMA_3B |= {"num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True}
CONFIGS = {
    "Llama-3.2-3B": transformers.LlamaConfig(**LLAMA_3B),
    "distilgpt2": transformers.GPT2Config(n_layer=6),
    "gpt-neo-125M": transformers.GPTNeoConfig(
        hidden_size=768, num_layers=12, num_heads=12, attention_types=[[["global", "local"], 6]]
    ),
}


def language_model(config, dtype=torch.float32, adapter=None):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        return peft.get_peft_model(model, peft.get_peft_config(adapter)) if adapter else model


def planned(row):
    shape = tuple(map(int, row["input_shape"].split("x")))
    options = {"optimizer": getattr(torch.optim, row["optimizer"]), "device": "cuda"}
    options["limit"] = int(row["gpu_bytes"]) if row["gpu_bytes"] else row["gpu"]
    if row["model"] in NETWORKS:
        labels = torch.zeros(shape[0], dtype=torch.long)
        network = importlib.import_module("torchvision.models").get_model(NETWORKS[row["model"]])
        return gp.plan_memory(
            network, shape, loss=lambda out: torch.nn.functional.cross_entropy(out, labels), **options
        )
    dtype, tokens = getattr(torch, row["dtype"].split()[0]), torch.ones(shape, dtype=torch.long)
    mask = torch.ones_like(tokens)
    mask[0, -1] = 0  # their batches were padded, which rules out flash attention
    model = language_model(CONFIGS[row["model"]], dtype, json.loads(row["peft_config"] or "null"))
    return gp.plan_memory(model, {"input_ids": tokens, "attention_mask": mask, "labels": tokens}, **options)


def against_the_records(targets):
    errors, wrongly_fit, refused = [], 0, 0
    for row in csv.DictReader(Path(__file__).with_suffix(".csv").read_text().splitlines()):
        plan, has_failed = planned(row), row["real_oom"] == "True"
        context = 0 if row["gpu_bytes"] else limits.parsed(row["gpu"]).context_bytes()  # peft's leave it out
        error = (plan.needed_bytes - context) / int(row["measured_bytes"]) - 1
        outcome = "it ran out of memory" if has_failed else f"{error:+.1%}"
        print(f"{row['model']} {row['variant']} {row['input_shape']}: fits={plan.fits}; {outcome}", flush=True)
        errors += [] if has_failed else [abs(error)]
        wrongly_fit += has_failed and plan.fits
        refused += not has_failed and not plan.fits
    targets.at_most("median error of needed_bytes", statistics.median(errors), 0.08)
    targets.at_most("jobs that failed and are said to fit", wrongly_fit, 0)
    targets.at_most("jobs that ran and are refused", refused, len(errors) / 10)


def speed(targets):
    tokens, lora = torch.ones(4, 512, dtype=torch.long), {"peft_type": "LORA", "target_modules": "all-linear"}
    for name, adapter, options in [
        ("full", None, {"limit": "H100"}),
        ("QLoRA", lora, {"limit": "T4", "quantize": "nf4"}),
    ]:
        model = language_model(transformers.LlamaConfig(), torch.float16 if adapter else torch.bfloat16, adapter)
        inputs = {"input_ids": tokens, "labels": tokens}
        time_s = seconds(lambda: gp.plan_memory(model, inputs, optimizer=torch.optim.AdamW, **options))  # noqa: B023
        targets.at_most(f"seconds for the whole plan of a 7B Llama, {name}", time_s, 15)


if __name__ == "__main__":
    targets = Targets()
    for part in (against_the_records, speed):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part(targets)
    targets.exit()
