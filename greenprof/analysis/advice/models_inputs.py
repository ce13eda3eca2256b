"""Rules about what a model is given."""

from greenprof.analysis.advice.registry import WORTH_TIME_S, ProfiledWork, rule
from greenprof.analysis.steps import count_of
from greenprof.results.records.advice import Finding
from greenprof.results.records.layers import SESSION, LayerRow
from greenprof.results.units import quantity

_MANY_CALLS = 16


@rule
def single_rows(work: ProfiledWork) -> Finding | None:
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
    action = "If no call needs the result of another, stack the inputs and call the model on batches of 32 or more."
    if timed is calls and any(row.type.endswith(("CausalLM", "LMHeadModel")) for row in work.layers):
        action += " If each call adds a token to the one before, pass its `past_key_values` on, or use `generate`."
    return Finding(
        finding="The model is called on one row at a time",
        evidence=f"{count:,} calls each had a batch of one, and took {work.share(forward_s)} of the time.",
        saving_s=forward_s,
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
    return Finding(
        finding="The input is mostly padding",
        evidence=f"The attention masks hide {quantity(padded / positions, 'share')} of {positions:,} positions.",
        saving_s=work.model_s * padded / positions,
        action=(
            'Pad each batch only to its longest sequence, with `padding="longest"` or `DataCollatorWithPadding`, '
            "and put sequences of like length in one batch."
        ),
    )
