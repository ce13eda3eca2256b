"""Rules about training settings that were left on for inference."""

from greenprof.advice.rules.registry import Work, rule
from greenprof.results.records.advice import Finding
from greenprof.results.run import Run

_MODE_DEPENDENT = ("Dropout", "BatchNorm")


def _is_inference(work: Work) -> bool:
    was_cut_short = isinstance(work.result, Run) and work.result.status != "ok"
    return work.has_model and not work.result.backward_s and not was_cut_short


@rule
def autograd_left_on(work: Work) -> Finding | None:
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
def train_mode_left_on(work: Work) -> Finding | None:
    training = [row for row in work.layers if row.training and any(kind in row.type for kind in _MODE_DEPENDENT)]
    if not _is_inference(work) or not training:
        return None
    return Finding(
        finding="The model is in train mode, with no backward pass",
        evidence=f"{len(training):,} dropout or batch norm layers ran as in training, which also changes the outputs.",
        saving_s=sum(row.self_s for row in training),
        action="For inference, call `model.eval()`.",
    )
