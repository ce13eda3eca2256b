"""Notes are a list of strings for users, and have codes and severities beside that."""

import greenprof as gp
from tests.support.basics import RELEASED


def details(result):
    return [(note["code"], note["severity"]) for note in result.to_dict()["note_details"]]


def test_codes_are_saved_and_the_list_stays_the_users_to_change(tmp_path):
    result = gp.benchmark(int, iterations=2)
    result.notes.append("Measured on battery.")
    result.save(tmp_path / "b.json")
    loaded = gp.load(tmp_path / "b.json")
    assert loaded.notes == result.notes and loaded.notes[-1] == "Measured on battery."
    assert details(loaded) == [("few_samples", "warning"), ("uncoded", "warning")]
    loaded.notes = []
    assert details(loaded) == []


def test_a_released_file_keeps_its_notes():
    assert details(gp.load(RELEASED / "benchmark-format-1.json")) == [("uncoded", "warning")]
