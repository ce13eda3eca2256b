"""Decides which candidates may be `best`: those whose outputs or accuracy are near enough to the baseline's."""

from collections.abc import Sequence
from dataclasses import dataclass

from greenprof.analysis.output_error import LEAST_COSINE, USUAL_TOLERANCE, OutputError
from greenprof.analysis.verdicts import REJECTED, Candidate
from greenprof.results.records.notes import Note, warning
from greenprof.results.result import add_notes

USUAL_ACCURACY_TOLERANCE = 0.01


@dataclass(frozen=True)
class AcceptanceRule:
    """The limit on a candidate's output error or, with an `accuracy_tolerance`, on its loss of accuracy."""

    tolerance: float = USUAL_TOLERANCE
    accuracy_tolerance: float | None = None
    # A recipe is lossy by design, so it must pass a check even where the baseline gives nothing to check against.
    needs_reference: bool = False

    def __str__(self) -> str:
        if self.accuracy_tolerance is not None:
            return f"with accuracy within {self.accuracy_tolerance:g}"
        rule = f"with output error within {100 * self.tolerance:g}% of the largest value"
        return rule + f", or with a cosine of at least {LEAST_COSINE} and nearly all answers unchanged" * (
            self.tolerance >= USUAL_TOLERANCE
        )

    def apply(self, candidates: Sequence[Candidate]) -> None:
        """Marks the candidates that may not win, and their own results too, so that they win no later comparison."""
        baseline, *others = (candidate for candidate in candidates if candidate.result is not None)
        for candidate in others:
            candidate.is_acceptable, reason = self._judge(candidate, baseline)
            candidate.reason = " ".join(filter(None, [candidate.reason, candidate.error.problem, reason])) or None
            if candidate.result and not candidate.is_acceptable:
                add_notes(candidate.result, [_rejection_note(baseline.name, candidate.reason)])

    def _judge(self, candidate: Candidate, baseline: Candidate) -> tuple[bool, str | None]:
        """Says whether a candidate is acceptable, and gives a reason where the reader needs one."""
        if candidate.error.is_broken:
            return False, None
        if self.accuracy_tolerance is not None:
            return _judge_accuracy(baseline.accuracy, candidate.accuracy, self.accuracy_tolerance)
        if candidate.error.has_no_reference and not self.needs_reference:
            return True, None
        return _judge_output(candidate.error, self.tolerance)


def _rejection_note(baseline: str, reason: str | None) -> Note:
    return warning(REJECTED, f"It was not acceptable in place of {baseline}. {reason or ''}".strip())


def _judge_output(error: OutputError, tolerance: float) -> tuple[bool, str | None]:
    if error.relative is None or error.unexcused is None:
        return False, None if error.problem else "Its output error is unknown."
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


def _judge_accuracy(before: float | None, after: float | None, tolerance: float) -> tuple[bool, str | None]:
    if before is None or after is None:
        return False, "Its loss of accuracy is unknown."
    if before - after > tolerance + 1e-12:
        return False, f"Its loss of accuracy, {before - after:.2g}, is over {tolerance:g}."
    return True, None
