"""What earlier releases saved is brought into today's form, once."""

import json

import pytest

import greenprof as gp
from greenprof.results.loading import from_dict
from tests.support.basics import RELEASED


def released(kind):
    return json.loads((RELEASED / f"{kind}-format-1.json").read_text())


def opened_twice(saved):
    """A migrated result that is saved again must not change any further."""
    result = from_dict(saved, "a file")
    assert from_dict(json.loads(json.dumps(result.to_dict())), "a file").to_dict() == result.to_dict()
    return result


def test_a_peak_that_was_sampled_in_words_is_marked():
    method = "Sampled, so a short spike may be missed: only Linux can reset the high-water mark."
    assert opened_twice(released("run") | {"peak_rss_method": method}).summary.source["peak_rss_bytes"] == "sampled"
    assert opened_twice(released("run")).summary.source["peak_rss_bytes"] == "measured"


@pytest.mark.parametrize(("share", "count"), [(0.25, 1), (1.0, 0)])
def test_layer_times_that_were_scaled_up_get_a_note(share, count):
    run = opened_twice(released("run") | {"traced_share": share})
    assert sum("scaled up from" in note for note in run.notes) == count


def test_a_candidate_that_only_the_table_rejects_wins_no_later_comparison():
    saved = released("comparison")
    saved["table"][1] |= {"acceptable": False, "reason": "Its output differs."}
    again = gp.compare(list(opened_twice(saved).results.values()))
    assert list(again.table.acceptable) == [True, False]


@pytest.mark.parametrize(
    ("before", "after", "differs"),
    [
        ("2×8, 4", "4, 2×8", False),
        ("2×8", "2×8, 1,000 items, the number 3", False),  # release 0.1 recorded only the shapes
        ("2×8, 1,000 items", "2×8, 1,001 items", True),
        ("the number 3", "the number 4", True),
        ("3 items", "the number 3", True),
    ],
)
def test_inputs_that_were_saved_as_text_are_compared_by_kind(before, after, differs):
    results = [opened_twice(released("benchmark") | {"inputs": text}) for text in (before, after)]
    assert any("different inputs" in note for note in gp.compare(results).notes) == differs
