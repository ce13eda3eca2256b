"""Holds the rules about a model's settings, its inputs and its costliest layer."""

import statistics

from greenprof.analysis.advice.registry import WORTH_TIME_S, ProfiledWork, graph_rule, rule
from greenprof.analysis.blocks import is_attention
from greenprof.analysis.steps import count_of
from greenprof.results.graph_analysis import Analysis
from greenprof.results.records.layers import SESSION, LayerRow
from greenprof.results.records.memory import bytes_by_kind, quoted
from greenprof.results.records.notes import Finding
from greenprof.results.run import Run
from greenprof.results.units import quantity

_MODE_DEPENDENT = ("Dropout", "BatchNorm")
_MANY_CALLS = 16
_SAVED_BY_FIXED_STATISTICS = 0.75  # of a batch norm's time
_USUAL_FLOPS_PER_CORE_S = 4e10
_BOTTLENECK = "One layer is a bottleneck"


def _is_inference(work: ProfiledWork) -> bool:
    was_cut_short = isinstance(work.result, Run) and work.result.status != "ok"
    return work.has_model and not work.result.backward_s and not was_cut_short


@rule
def autograd_left_on(work: ProfiledWork) -> Finding | None:
    recorded = [row for row in work.layers if row.requires_grad]
    if not _is_inference(work) or not recorded:
        return None
    return Finding(
        finding="Autograd is on, with no backward pass",
        evidence="The model recorded its work for gradients that were never computed.",
        saving_bytes=_kept_for_backward(work, recorded),
        action="For inference, use `with torch.inference_mode():`.",
    )


def _kept_for_backward(work: ProfiledWork, recorded: list[LayerRow]) -> int | None:
    """Estimates the memory that autograd adds to the peak. If outputs are kept, so are all of their calls' graphs."""
    parents = {(row.model, row.layer.rpartition(".")[0]) for row in work.layers if row.layer}
    outputs = sorted(row.output_bytes or 0 for row in recorded if (row.model, row.layer) not in parents)
    result = work.result
    if isinstance(result, Run) and result.records.peak:
        kept = bytes_by_kind(result.records.memory, result.records.peak.device)["activations"]
    else:
        on_gpus = max((gpu.peak_allocated_bytes or 0 for gpu in result.records.gpus), default=0)
        risen = on_gpus or result.peak_rss_delta_bytes or 0
        kept = min(max(sum(outputs), risen), sum(outputs) * max(row.calls for row in recorded))
    return max(0, kept - sum(outputs[-2:])) or None  # a layer's input and its output are needed anyway


@rule
def train_mode_left_on(work: ProfiledWork) -> Finding | None:
    training = [row for row in work.layers if row.training and any(kind in row.type for kind in _MODE_DEPENDENT)]
    if not _is_inference(work) or not training:
        return None
    return Finding(
        finding="The model is in train mode, with no backward pass",
        evidence=f"{len(training):,} dropout or batch norm layers ran as in training, which also changes the outputs.",
        cost_s=sum(row.self_s for row in training),
        saving_s=sum(row.self_s * (_SAVED_BY_FIXED_STATISTICS if "BatchNorm" in row.type else 1) for row in training),
        action="For inference, call `model.eval()`.",
    )


@rule
def evaluation_with_autograd(work: ProfiledWork) -> Finding | None:
    """Finds evaluation that records gradients in a run that also trains. `autograd_left_on` covers other runs."""
    count, time_s = work.symptoms.evaluations_with_graph, work.symptoms.evaluation_with_graph_s
    if not work.has_model or not work.result.backward_s or not count or time_s < 0.02 * work.time_s:
        return None
    return Finding(
        finding="Evaluation records gradients",
        evidence=(
            f"{count:,} {'call' if count == 1 else 'calls'} of the model, which took {quantity(time_s, 's')}, "
            "kept their activations for a backward pass that never came."
        ),
        action="Put the evaluation inside `with torch.no_grad():`.",
    )


@rule
def generation_without_cache(work: ProfiledWork) -> Finding | None:
    result = work.result
    if result.kv_cache_bytes != 0 or result.inter_token_s is None:
        return None
    generation = result.records.generation if isinstance(result, Run) else None
    decode_s = generation.decode_s if generation else work.time_s - (result.first_token_s or 0.0)
    return Finding(
        finding="Generation has no KV cache",
        evidence=f"Each token ran the whole sequence again, and took {quantity(result.inter_token_s, 's')}.",
        cost_s=max(0.0, decode_s),
        saving_s=_time_on_earlier_tokens(work),
        action="Pass `use_cache=True` to `generate`. Gradient checkpointing in train mode also turns the cache off.",
    )


def _time_on_earlier_tokens(work: ProfiledWork) -> float | None:
    """Estimates the time that went into earlier tokens, from how each step was slower than the one before."""
    steps = [row for row in work.steps if row.kind == "decode" and row.count == 1]
    shape = next((row.output_shape for row in work.layers if row.type == "Embedding"), None)
    has_one_prompt = count_of([row for row in work.steps if row.kind == "prefill"]) == 1
    if not shape or len(shape) != 3 or not has_one_prompt or len(steps) < max(8, shape[1] / 3):
        return None
    earlier = range(shape[1] - len(steps), shape[1])  # the tokens before each step's own
    per_token_s = statistics.linear_regression(earlier, [row.wall_s for row in steps]).slope
    saving_s = per_token_s * sum(earlier)
    return saving_s if 0 < saving_s < sum(row.wall_s for row in steps) else None


@rule
def single_rows(work: ProfiledWork) -> Finding | None:
    """Finds many calls of a model that each have a batch of one."""
    calls = [row for row in work.steps if row.kind == "eval" and not work.symptoms.cached_calls]
    prompts = [row for row in work.steps if row.kind == "prefill"]
    if count_of(prompts) > count_of(calls):
        count, timed = count_of(prompts), [row for row in work.steps if row.kind in ("prefill", "decode")]
    else:
        count, timed = count_of(calls), calls
    forward_s = sum(row.forward_s or 0.0 for row in timed)
    if count < _MANY_CALLS or forward_s < max(0.3 * work.time_s, WORTH_TIME_S):
        return None
    # A row's shape is that of its largest output, so one call with a batch would show.
    weighted = [row for row in work.layers if row.output_shape and (row.params or row.type == SESSION)]
    if not weighted or not all(map(_has_one_row, weighted)) or any(row.type.endswith("Cell") for row in weighted):
        return None
    roots = [row for row in work.layers if not row.depth]
    if timed is calls and any(row.output_shape == work.symptoms.state_shape for row in roots if row.output_shape):
        return None  # each output has the shape of the next input, as in a denoising loop
    # A batch saves the overhead of the calls, and none of their arithmetic.
    threads = work.result.system.get("torch_threads")
    flops_per_s = _USUAL_FLOPS_PER_CORE_S * (threads if isinstance(threads, int) else 1)
    arithmetic_s = 2 * sum(row.macs or 0 for row in work.layers) / flops_per_s
    is_overhead = arithmetic_s < forward_s / 4 and all(row.macs is not None for row in weighted)
    action = "If no call needs the result of another, stack the inputs and call the model on batches of 32 or more."
    if timed is calls and any(row.type.endswith(("CausalLM", "LMHeadModel")) for row in work.layers):
        action += " If each call adds a token to the one before, pass its `past_key_values` on, or use `generate`."
    return Finding(
        finding="The model is called on one row at a time",
        evidence=f"{count:,} calls each had a batch of one, and took {work.share(forward_s)} of the time.",
        cost_s=forward_s,
        saving_s=forward_s * (1 - 1 / min(count, 32)) - arithmetic_s if is_overhead else None,
        action=action,
    )


def _has_one_row(layer: LayerRow) -> bool:
    shape = layer.output_shape or ()
    return shape[0] == 1 or (len(shape) == 1 and layer.type == "Linear")


@rule
def mostly_padding(work: ProfiledWork) -> Finding | None:
    padded, positions = work.symptoms.padded_positions, work.symptoms.positions
    if not work.has_model or padded <= positions / 2:
        return None
    real = 1 - padded / positions
    # Attention's work grows with the square of the length, and that of the other layers with the length.
    quadratic_s = sum(row.time_s for row in work.layers if is_attention(row) or _is_square(row.output_shape or ()))
    return Finding(
        finding="The input is mostly padding",
        evidence=f"The attention masks hide {quantity(padded / positions, 'share')} of {positions:,} positions.",
        cost_s=work.model_s,
        saving_s=quadratic_s * (1 - real**2) + (work.model_s - quadratic_s) * (1 - real),
        action=(
            'Pad each batch only to its longest sequence, with `padding="longest"` or `DataCollatorWithPadding`, '
            "and put sequences of like length in one batch."
        ),
    )


def _is_square(shape: tuple[int, ...]) -> bool:
    return len(shape) == 4 and shape[-1] == shape[-2]


@rule
def slow_layer(work: ProfiledWork) -> Finding | None:
    """Finds a layer that is slow out of proportion to its work, or that dwarfs many others."""
    ranked = sorted(work.layers, key=lambda row: -row.time_s)
    if (
        not work.has_model
        or not work.has_layer_times
        or len(ranked) < 3
        or (work.has_busy_neighbours and ranked[0].calls < 3)
    ):
        return None
    top = ranked[0]
    if top.type == "DataParallel":  # it waits for its replicas, whose time is in their own rows
        return None
    if top.time_s < 0.3 * work.time_s or top.time_s < 2e-4 * top.calls:
        return None
    lead = top.time_s / max(ranked[1].time_s, 1e-12)
    all_macs = sum(row.macs or 0 for row in ranked)
    is_inefficient = not top.macs or top.time_s / work.model_s > 3 * top.macs / all_macs
    saving_s, top_name = None, quoted(top.layer or top.model)
    if is_inefficient and lead >= 3:
        # It would take this much less, if it did its MACs as fast as the other layers do theirs.
        saving_s = top.time_s - (work.model_s - top.time_s) * (top.macs or 0) / max(1, all_macs - (top.macs or 0))
        action = "Profile again with `ops=True` (`--ops` in the magic) to see which of its operators take the time."
    elif len(ranked) > 5 and lead >= 10:
        action = f"Quantise {top_name}, or give it fewer outputs. `gp.optimize` measures what quantisation gains."
    else:
        return None
    passes = " in its forward and backward passes" if top.backward_s else ""
    passes += " (sampled)" if top.time_source == "sampled" else ""
    evidence = (
        f"{top.layer or top.model} ({top.type}) takes {work.share(top.time_s)} of the time{passes}, "
        f"which is {lead:.0f} times as much as the next layer."
    )
    return Finding(finding=_BOTTLENECK, evidence=evidence, cost_s=top.time_s, saving_s=saving_s, action=action)


@graph_rule
def dominant_layer(analysis: Analysis) -> Finding | None:
    """Finds a layer that has far more MACs than any other."""
    ranked = sorted(((row.macs, row) for row in analysis.records.layers if row.macs), key=lambda pair: -pair[0])
    if not analysis.macs or len(ranked) <= 5 or ranked[0][0] < max(0.3 * analysis.macs, 10 * ranked[1][0]):
        return None
    macs, top = ranked[0]
    return Finding(
        finding=_BOTTLENECK,
        evidence=f"{top.layer} ({top.op}) has {quantity(macs / analysis.macs, 'share')} of the MACs.",
        action=f"Give {quoted(top.layer)} fewer outputs, or run it on fewer positions.",
    )
