"""Whether a candidate's outputs are near enough to the baseline's, and why."""

from collections.abc import Sequence

from greenprof.benchmarking.output_error import LEAST_COSINE, USUAL_TOLERANCE, OutputError
from greenprof.benchmarking.verdicts import Candidate


def reject_inaccurate(candidates: Sequence[Candidate], tolerance: float, accuracy_tolerance: float | None) -> str:
    """Mark the candidates that are too far from the first, or were not checked. Gives the rule in words."""
    original, *others = candidates
    for candidate in others:
        if candidate.result is None or not candidate.is_acceptable:
            continue
        if accuracy_tolerance is None:
            candidate.is_acceptable, reason = _by_output(candidate.error, tolerance)
        else:
            candidate.is_acceptable, reason = _by_accuracy(original.accuracy, candidate.accuracy, accuracy_tolerance)
        candidate.reason = " ".join(filter(None, [candidate.reason, reason])) or None
    if accuracy_tolerance is not None:
        return f"with accuracy within {accuracy_tolerance:g}"
    rule = f"with output error within {100 * tolerance:g}% of the largest value"
    return rule + f", or the same answers at a cosine of {LEAST_COSINE}" * (tolerance >= USUAL_TOLERANCE)


def _by_output(error: OutputError, tolerance: float) -> tuple[bool, str | None]:
    if error.relative is None or error.unexcused is None:
        return False, "Its output error is unknown."
    if error.relative <= tolerance:
        if error.unexcused > tolerance:
            return False, f"{error.unexcused:.1%} of its labels differ."
        if error.changes_answers:
            return True, f"Its values are within the tolerance, but its top-1 agreement is {error.agreement:.1%}."
        return True, None
    measures = [f"cosine similarity is {error.cosine:.3f}"] if error.cosine is not None else []
    measures += [f"top-1 agreement is {error.agreement:.1%}"] if error.agreement is not None else []
    measured = " and its ".join(measures)
    # Someone who asks for less than the usual tolerance wants the values themselves.
    if tolerance >= USUAL_TOLERANCE and error.unexcused <= tolerance:
        return True, f"It is accepted because its {measured}, although its output error is {error.relative:.2g}."
    reason = f"Its output error, {error.relative:.2g}, is over {tolerance:g}."
    return False, f"{reason} Its {measured}." if measured else reason


def _by_accuracy(before: float | None, after: float | None, tolerance: float) -> tuple[bool, str | None]:
    if before is None or after is None:
        return False, "Its loss of accuracy is unknown."
    if before - after > tolerance + 1e-12:
        return False, f"Its loss of accuracy, {before - after:.2g}, is over {tolerance:g}."
    return True, None
