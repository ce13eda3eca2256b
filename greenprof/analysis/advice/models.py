"""Rules about settings that suit training, and were left on for inference."""

from greenprof.analysis.advice.registry import ProfiledWork, rule
from greenprof.results.records.advice import Finding
from greenprof.results.run import Run
from greenprof.results.units import quantity

_MODE_DEPENDENT = ("Dropout", "BatchNorm")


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
        evidence=f"{len(recorded):,} layers recorded their work for gradients that were never computed.",
        saving_bytes=sum(row.output_bytes or 0 for row in recorded),
        action="For inference, use `with torch.inference_mode():`.",
    )


@rule
def train_mode_left_on(work: ProfiledWork) -> Finding | None:
    training = [row for row in work.layers if row.training and any(kind in row.type for kind in _MODE_DEPENDENT)]
    if not _is_inference(work) or not training:
        return None
    return Finding(
        finding="The model is in train mode, with no backward pass",
        evidence=f"{len(training):,} dropout or batch norm layers ran as in training, which also changes the outputs.",
        saving_s=sum(row.self_s for row in training),
        action="For inference, call `model.eval()`.",
    )


@rule
def evaluation_with_autograd(work: ProfiledWork) -> Finding | None:
    """In a run that also trains. Without training, the rule above applies."""
    count, time_s = work.symptoms.evaluations_with_graph, work.symptoms.evaluation_with_graph_s
    if not work.has_model or not work.result.backward_s or not count or time_s < 0.02 * work.time_s:
        return None
    return Finding(
        finding="Evaluation records gradients",
        evidence=(
            f"{count:,} {'call' if count == 1 else 'calls'} of the model, which took {quantity(time_s, 's')}, "
            "kept their activations for a backward pass that never came."
        ),
        saving_bytes=sum(row.saved_bytes or 0 for row in work.layers) or None,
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
        saving_s=max(0.0, decode_s),
        action="Pass `use_cache=True` to `generate`. Gradient checkpointing in train mode also turns the cache off.",
    )
