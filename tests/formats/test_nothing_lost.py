"""An imported CSV loses no row, zero or column in silence."""

import pytest

import greenprof as gp


@pytest.fixture
def load(tmp_path):
    def loaded(text):
        (tmp_path / "m.csv").write_text(text)
        return gp.load(tmp_path / "m.csv")

    return loaded


def test_zeros_units_per_call_and_names_with_a_hash(load):
    assert load("latency_ms,energy_mj\n1,0\n1,0\n1,0\n1,4\n").energy_per_call_j == 0.001
    assert load("latency_ms,accuracy\n1,0\n1,1\n").accuracy == 0.5
    assert load("latency (ms per call),energy (mJ/inference)\n1,2\n").energy_per_call_j == 0.002
    assert load("latency_ms,energy_mj,power_w\n1,2,\n1,,4\n").energy_per_call_j == 0.003
    assert list(load("model,latency_ms\n#1 small,1.5\nbig,3\n").table.index) == ["#1 small", "big"]


def test_what_is_skipped_is_listed(load):
    result = load(
        "My runs\nrun,model,latency_ms,energy_mj,charge (mAh)\n1,a,1,2,9\n# warm now\n2,a,3,,9\n,Total,4,2,\n"
    )
    notes = " ".join(result.notes)
    assert result.calls == 2
    for words in [
        "1 above the header",
        "line 4 (a comment)",
        "line 6 (a summary",
        "'run', 'charge (mAh)'",
        "1 of the 2",
    ]:
        assert words in notes


@pytest.mark.parametrize("last", ["y", '6 inch"'])
def test_a_stray_quote_is_refused_and_a_note_of_two_lines_is_not(load, last):
    with pytest.raises(gp.GreenprofError, match="line 2 opens a quote"):
        load(f'model,latency_ms,note\na,1,"5 inch\na,2,x\na,3,{last}\n')
    assert load('model,latency_ms,note\na,1,"warm,\nthen hot"\na,2,x').calls == 2
