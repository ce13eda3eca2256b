"""The followed and the planned peak of tensors, beside torch's MemTracker, with torch's allocator as the truth.

Name cases, or `large`, to run only those. `offline` runs three with random weights, which need no download.
With a GPU, the models run there.
"""

import itertools
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from harness import Targets, interleaved, seconds
from torch.distributed._tools.mem_tracker import MemTracker
from workloads import pretrained

import greenprof as gp

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MIB = 1 << 20
NEW_TOKENS = 16
LARGE = """
import resource, time, torch, transformers, greenprof as gp
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig())
began, shape = time.perf_counter(), (4, 2048)
inputs = {"input_ids": shape, "labels": shape}
plan = gp.plan_memory(model, inputs, optimizer=torch.optim.AdamW, device="cuda", limit="80 GB")
print(model.num_parameters(), plan.peak_tensor_bytes, time.perf_counter() - began)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


class Case(NamedTuple):
    make: Callable[[], torch.nn.Module]
    inputs: Callable[[int], dict]
    rows: int
    trains: bool = True


def images(rows):
    return {"pixel_values": torch.randn(rows, 3, 224, 224), "labels": torch.zeros(rows, dtype=torch.long)}


def sentences(rows):
    return {"input_ids": torch.randint(1000, 9000, (rows, 128)), "labels": torch.zeros(rows, dtype=torch.long)}


def text(rows):
    return dict.fromkeys(["input_ids", "labels"], torch.randint(1000, 9000, (rows, 128)))


def prompts(rows):
    return {"input_ids": torch.randint(1000, 9000, (rows, 128))}


def distilbert():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return pretrained("AutoModelForSequenceClassification", name)


def with_lora():
    import peft

    return peft.get_peft_model(distilbert(), peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"]))


def llama():
    return pretrained("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct").float()


CASES = {
    "resnet": Case(lambda: pretrained("AutoModelForImageClassification", "microsoft/resnet-50"), images, 8),
    "distilbert": Case(distilbert, sentences, 8),
    "lora": Case(with_lora, sentences, 8),
    "vit": Case(lambda: pretrained("AutoModelForImageClassification", "google/vit-base-patch16-224"), images, 4),
    "llama": Case(llama, text, 2),
    "generation": Case(llama, prompts, 8, trains=False),
}

SMALL_LLAMA = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
OFFLINE = {
    "random resnet": Case(lambda: transformers.ResNetForImageClassification(transformers.ResNetConfig()), images, 8),
    "random vit": Case(lambda: transformers.ViTForImageClassification(transformers.ViTConfig()), images, 4),
    "random llama": Case(lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL_LLAMA)), text, 2),
}


class Job:
    """A case's model, with a new optimizer and new inputs."""

    def __init__(self, case, model, rows):
        self.model, self.trains = model.train(case.trains), case.trains
        self.inputs = {name: value.to(DEVICE) for name, value in case.inputs(rows).items()}
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-7)
        self.settings = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}

    def step(self):
        if self.trains:
            self.model(**self.inputs).loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        else:
            self.model.generate(**self.inputs, **self.settings)
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    def run(self, after_each=bool):
        for _ in range(2 if self.trains else 1):  # the optimizer's state exists only from the second step
            self.step()
            after_each()

    def plan(self, limit):
        if self.trains:
            return gp.plan_memory(self.model, self.inputs, optimizer=torch.optim.AdamW, limit=limit)
        return gp.plan_memory(self.model.generate, self.inputs | self.settings, limit=limit)

    def true_peak(self):
        earlier = {one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in self.earlier()}
        if DEVICE == "cuda":
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            self.run()
            return sum(earlier.values()) + torch.cuda.max_memory_allocated() - before
        with torch.profiler.profile(profile_memory=True) as profiler:
            self.run()
        events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return sum(earlier.values()) + max(itertools.accumulate(event.nbytes() for event in events))

    def followed_peak(self):
        with gp.profile(memory=True) as run:
            self.run()
        return run.peak_tensor_bytes

    def tracked_peak(self, work=None):
        tracker = MemTracker()
        tracker.track_external(self.model, self.optimizer, *self.inputs.values())
        # It refuses a second call of a model unless it is reset.
        if self.trains:
            with tracker:
                work() if work else self.run(tracker.reset_mod_stats)
        else:
            with self.model.register_forward_hook(lambda *_: tracker.reset_mod_stats()), tracker:
                self.step()
        return max(sizes["Total"] for sizes in tracker.get_tracker_snapshot("peak").values())

    def earlier(self):
        return (*self.model.parameters(), *self.model.buffers(), *self.inputs.values())


def measure(name, case, targets):
    model = case.make().to(DEVICE)

    def job(rows=case.rows):
        return Job(case, model, rows)

    job(2).step()
    truth = job().true_peak()
    limit, plans = int(1.5 * truth), []
    planning_s = seconds(lambda: plans.append(job().plan(limit)))
    peaks = {"followed": job().followed_peak(), "planned": plans[0].peak_tensor_bytes}
    try:
        peaks["MemTracker"] = job().tracked_peak()
    except Exception as error:
        print(f"{name}: MemTracker fails ({error!r:.100})")
    errors = ", ".join(f"{tool} {peak / truth - 1:+.1%}" for tool, peak in peaks.items())
    print(f"{name}: the allocator's peak is {truth / MIB:,.0f} MiB; {errors}. Planning took {planning_s:.1f} s.")
    for tool in ("followed", "planned"):
        targets.at_most(f"{name}, error of the {tool} peak", abs(peaks[tool] / truth - 1), 0.05)

    rows = plans[0].max_batch_size
    larger = max(rows + 1, int(1.1 * rows))
    targets.at_most(f"{name}, the largest batch ({rows}) / the limit", job(rows).true_peak() / limit, 1)
    targets.at_least(f"{name}, a batch of {larger} / the limit", job(larger).true_peak() / limit, 1)

    timed = job()
    timed.step()
    ways = {"bare": timed.step, "greenprof": gp.profile(memory=True)(timed.step)}
    ways |= {"MemTracker": lambda: timed.tracked_peak(timed.step)} if "MemTracker" in peaks else {}
    samples = interleaved({way: lambda work=work: seconds(work) for way, work in ways.items()}, 5)
    added = {way: statistics.median(map(lambda a, b: a / b - 1, samples[way], samples["bare"])) for way in ways}
    shares = ", ".join(f"{way} adds {share:.0%}" for way, share in added.items() if way != "bare")
    print(f"{name}: a step takes {statistics.median(samples['bare']):.2f} s; {shares}, start and stop included.")
    if DEVICE == "cpu":  # the target is for the CPU. A GPU's steps are too short to hide the same cost per operator.
        targets.at_most(f"{name}, time added by memory=True", added["greenprof"], 0.25)


def large(targets):
    params, peak, planning_s, resident_kib = map(float, subprocess.check_output([sys.executable, "-c", LARGE]).split())
    print(
        f"A Llama of {params / 1e9:.1f} billion parameters needs {peak / 1e9:.0f} GB. Planning took {planning_s:.0f} s."
    )
    targets.at_most("GB of RAM to plan it", resident_kib * 1024 / 1e9, 1)


if __name__ == "__main__":
    targets = Targets()
    transformers.set_seed(0)
    for name in OFFLINE if sys.argv[1:] == ["offline"] else sys.argv[1:] or [*CASES, "large"]:
        large(targets) if name == "large" else measure(name, (CASES | OFFLINE)[name], targets)
    targets.exit()
