"""The truth about memory: the peak of torch's own allocator."""

import itertools

import torch


def allocator_peak(work, device="cpu"):
    """The most that `work` has allocated at once. Whatever existed before it is left out."""
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        work()
    events = (event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]")
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def train(model, inputs, optimizer=torch.optim.AdamW, steps=2, autocast=None):
    made = optimizer([weight for weight in model.parameters() if weight.requires_grad])
    for _ in range(steps):
        with torch.autocast(next(model.parameters()).device.type, autocast, enabled=autocast is not None):
            output = model(**inputs) if isinstance(inputs, dict) else model(inputs)
            loss = output.loss if isinstance(inputs, dict) else output.sum()
        loss.backward()
        made.step()
        made.zero_grad()


def by_kind(result):
    return result.memory.groupby("kind").bytes.sum().to_dict()
