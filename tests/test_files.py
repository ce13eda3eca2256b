"""Bytes as text."""

import pytest

from greenprof.files import decoded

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
