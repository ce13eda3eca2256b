"""Bytes as text, and files that must not be replaced."""

import pytest

import greenprof as gp
from greenprof.files import decoded
from tests.support.basics import sleep_profiled

# A statistical detector misreads each of these in one encoding or another.
TEXTS = ["latency µs\n1\n", "model;latency_ms\nмодель;1\n", "name,ÀÉÎÕÜ×–€\n", '{"a": "\x1b[31m ███▌"}', "runs: 5\x1a"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", TEXTS)
def test_unicode_with_or_without_a_bom(text, encoding):
    assert decoded(text.encode(encoding)) == text


@pytest.mark.parametrize("text", [TEXTS[0], TEXTS[2]])
def test_windows_1252(text):
    assert decoded(text.encode("cp1252")) == text


def test_big_endian_with_a_bom():
    assert decoded("\ufeffµs".encode("utf-16-be")) == "µs"


def test_a_byte_that_windows_1252_leaves_undefined(caplog):
    assert decoded(b"latency \xb5s,\x81") == "latency µs,\x81"
    assert not caplog.records


@pytest.mark.parametrize("method", ["save", "to_csv", "to_markdown"])
def test_a_read_only_file_is_left_alone_even_through_a_link(method, tmp_path):
    (kept := tmp_path / "kept").write_text("mine")
    kept.chmod(0o444)
    (link := tmp_path / "link").symlink_to(kept)
    for path in (kept, link):
        with pytest.raises(gp.GreenprofError, match="read-only"):
            getattr(sleep_profiled(0), method)(path)
    assert (kept.read_text(), sorted(tmp_path.iterdir())) == ("mine", [kept, link])


def test_a_suite_finds_a_read_only_output_before_it_runs(tmp_path):
    (tmp_path / "suite.yaml").write_text("benchmarks: [{operator: relu}]")
    (tmp_path / "suite.json").touch(0o444)
    with pytest.raises(gp.GreenprofError, match="read-only"):
        gp.suite(tmp_path / "suite.yaml", output_dir=tmp_path)
    assert not (tmp_path / "summary.csv").exists()
