"""Real fine-tuning and generation give the same under `%%greenprofile`, even on an NVIDIA driver from 2020."""

import pytest

from tests.fakes.nvml import NEWER_THAN_2020, build
from tests.support.basics import linux_only, program
from tests.support.kernels import WIDGET, Kernel

SET_UP = """
%load_ext greenprof
import ctypes, os, resource, pynvml, torch, transformers
from tests.fakes.nvml import FakeNvml
os.environ.pop("CUDA_VISIBLE_DEVICES", None)
nvml = FakeNvml({library!r})
nvml.add(100)
pynvml.nvmlLib = nvml.library
transformers.logging.set_verbosity_error()
tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
prompt = tokenizer("A profiler that people leave on must", return_tensors="pt")
len(b"x" * (3 << 30))  # a record that the work stays below, so that the peak which it prints is known
"""
WORK = """
transformers.set_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
rows = [{{"input_ids": prompt.input_ids[0], "labels": prompt.input_ids[0]}}] * 6
settings = transformers.TrainingArguments(
    {folder!r}, per_device_train_batch_size=2, num_train_epochs=1, logging_steps=1, save_strategy="no", report_to=[]
)
trainer = transformers.Trainer(model, settings, train_dataset=rows)
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
tokens = model.eval().generate(**prompt, max_new_tokens=8, do_sample=True).tolist()
outcome = losses, tokens, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
del model, trainer
"""


@linux_only
@pytest.mark.slow
@pytest.mark.pretrained
def test_the_losses_tokens_and_peak_are_the_same_with_a_profile(tmp_path):
    library = build(program("cc", "gcc"), tmp_path, without=NEWER_THAN_2020)
    kernel, work = Kernel(), WORK.format(folder=str(tmp_path))
    try:
        kernel.run(SET_UP.format(library=str(library)))
        kernel.run(work)
        plain = kernel.value("outcome")
        reply = kernel.run(f"%%greenprofile -o run{work}")
        assert kernel.value("outcome") == plain and len(plain[0]) == 3
        assert reply.shown(WIDGET)
        assert kernel.value("float(run.energy.set_index('domain').power_w['gpu0'])") == pytest.approx(100, rel=0.1)
        assert kernel.value("[note for note in run.notes if 'failed' in note]") == []
    finally:
        kernel.close()
