"""Measurements from other tools and devices."""

import json

import pytest

import greenprof as gp
from tests.support.basics import ROOT


def loaded(tmp_path, content, encoding="utf-8"):
    (tmp_path / "phone.csv").write_bytes(content.encode(encoding))
    return gp.load(tmp_path / "phone.csv")


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("latency_ms,energy_mj\n12.5,1250\n1500,750\n", "utf-8"),
        (
            "Messung vom Gerät;;\r\n\r\nLauf;Latency (ms);Energy [mJ]\r\n1;12,5;1.250\r\n2;1.500,0;750\r\n;;\r\n",
            "utf-8-sig",
        ),
        ("sep=;\nLatency µs;Energy J\n12 500;1,25\n1 500 000;0,75\n", "cp1252"),
        ("run\tLATENCY_S\tenergy_j\n1\t0.0125\t1.25\n2\t1.5\t.75\nTotal\t1.5125\t2\n", "utf-16"),
        ('latency_ms, power_w\n"12,5", 100\n1500, "0,5"\n', "utf-8"),
        ("Latency, ms;Energy, mJ\n12,5;1250\n1500;750\n", "utf-16-le"),
        ("latency_ms,energy_mj,note (a;b|c)\n12.5,1250,\n1500,750,\n", "utf-8"),
    ],
)
def test_a_csv_as_people_save_it(tmp_path, content, encoding):
    result = loaded(tmp_path, content, encoding)
    assert list(result.samples.latency_s) == pytest.approx([0.0125, 1.5])
    assert (result.name, result.energy_per_call_j) == ("phone", pytest.approx(1))
    assert "Imported" in result.to_html()


def test_several_models_make_a_comparison(tmp_path):
    result = loaded(tmp_path, "model,device,latency_ms\nfp32,Pi,20\nint8,Pi,5\nfp32,Pi,22\n")
    assert result.table.median_s.to_dict() == pytest.approx({"fp32": 0.021, "int8": 0.005})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("latency\n1\n", "has no unit"),
        ("latency_ms\n1\nfast\n", "line 3: 'fast'"),
        ("latency_ms\n-1\n", "line 2"),
        ("latency_ms,name\n1,5,a\n", "more cells"),
        ("latency_ms\tname\n1,500\ta\n", "ambiguous"),
        ("latency_ms\n", "no measurements"),
        ("a,b\n1,2\n", "latency_ms column"),
    ],
)
def test_a_bad_csv(tmp_path, content, message):
    with pytest.raises(gp.GreenprofError, match=message):
        loaded(tmp_path, content)


def test_a_file_that_greenai_profiler_wrote(tmp_path):
    data = json.loads((ROOT / "tests/data/greenai-profiler.json").read_text())
    data["benchmark"]["energy"] |= {
        "status": "measured",
        "total_energy_joules": 100,
        "energy_per_inference_joules": 0.5,
    }
    (tmp_path / "theirs.json").write_text(json.dumps(data))
    result = gp.load(tmp_path / "theirs.json")
    assert (result.median_s, result.items) == (data["benchmark"]["latency"]["median_seconds"], 4)
    assert (result.energy_per_call_j, result.peak_rss_bytes, list(result.layers.type)) == (2, None, ["Linear", "ReLU"])
    assert "different machines" in gp.compare([result, gp.benchmark(int, iterations=1)]).to_html()


def test_one_name_typed_in_two_ways_is_one_model(tmp_path):
    (tmp_path / "edge.csv").write_text("model,latency_ms\nMobile Net,1\nMOBILE\u00a0NET,3\n", encoding="utf-8")
    result = gp.load(tmp_path / "edge.csv")
    assert (result.name, result.median_s) == ("Mobile Net", 0.002)
