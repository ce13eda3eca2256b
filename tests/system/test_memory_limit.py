"""Control groups, laid out as the kernel's documentation of both versions describes."""

import psutil
import pytest

from greenprof.system import memory_limit
from tests.fakes.cgroups import limit_memory

MIB = 1 << 20


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("limited", ["", "jobs", "jobs/ours"])
def test_a_limit_on_any_group_above_counts_and_the_file_cache_is_free(tmp_path, monkeypatch, version, limited):
    root, own = limit_memory(tmp_path, 100 * MIB, used=90 * MIB, cache=60 * MIB, version=version, group=limited)
    monkeypatch.setattr(memory_limit, "CGROUP_ROOT", root)
    monkeypatch.setattr(memory_limit, "OWN_CGROUPS", own)
    assert memory_limit.read() == (30 * MIB, 100 * MIB, True)


def test_without_a_limit_it_is_the_machines(tmp_path, monkeypatch):
    root, own = limit_memory(tmp_path, "max", used=MIB)
    monkeypatch.setattr(memory_limit, "CGROUP_ROOT", root)
    for listing in (own, tmp_path / "missing"):
        monkeypatch.setattr(memory_limit, "OWN_CGROUPS", listing)
        assert memory_limit.read()[1:] == (psutil.virtual_memory().total, False)
