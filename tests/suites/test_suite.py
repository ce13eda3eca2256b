"""Suites: operators, the file format, the output files and the wizard."""

import csv
import io
import sys

import numpy as np
import pytest
import torch

import greenprof as gp
from greenprof.analysis.output_error import outputs_of
from greenprof.suites import backends, cases, presets, suite_file
from tests.support.basics import HOSTILE, ROOT
from tests.support.onnx_models import onnx_model, saved, weight

BACKENDS = ("cpu", "torch_cpu", "onnxruntime_cpu")
SIZES = {"input_shape": (2, 8, 6, 4), "output_channels": 3, "matrix_m": 3, "matrix_k": 5, "matrix_n": 4}
UNUSUAL = {"axis": 1, "groups": 4, "stride": 2, "padding": 2, "kernel_size": (3, 2), "batch_size": 2, "num_heads": 4}
COLUMNS = """name operator precision backend input_description latency_ms throughput_ops_per_s mean_abs_error
max_abs_error latency_median_ms latency_p90_ms latency_std_ms valid_runs failed_runs oom_runs peak_memory_mb
gpu_memory_allocated_mb gpu_memory_reserved_mb power_w energy_mj edp_mj_ms preprocess_ms inference_ms postprocess_ms"""
SUITE = """\
output_dir: out
warmup: 0
runs: 3
backends: [CPU, torch_cpu, onnxruntime_cpu, tvm_cpu]
benchmarks:
  - name: product
    operator: MatMul
    matrix_m: 8
    matrix_k: 16
    matrix_n: 4
    precision_modes: [fp32, int8_sim, int8]
  - operator: relu
"""


def output_of(case, precision, backend):
    (output,) = (
        one.values for one in outputs_of(backends.prepare(case, cases.operands(case, 0), precision, backend)())
    )
    return output


def run(tmp_path, text, **options):
    (tmp_path / "suite.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return gp.suite(tmp_path / "suite.yaml", output_dir=tmp_path / "out", **options)


def summary(folder):
    return list(csv.DictReader(io.StringIO((folder / "summary.csv").read_text())))


@pytest.mark.parametrize("operator", cases.FAMILY)
def test_every_backend_gives_torchs_values(operator):
    target = {"target_shape": (3, 2) if operator.startswith("adaptive") else (4, 96)}
    for settings, precision in [({}, "fp32"), (UNUSUAL | target, "fp32"), ({}, "int8_sim"), (UNUSUAL, "shift_only")]:
        case = cases.make("", operator, **SIZES | settings)
        expected = output_of(case, precision, "torch_cpu")
        for backend in ("cpu", "onnxruntime_cpu"):
            actual = output_of(case, precision, backend)
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True, err_msg=f"{backend} {case}")


@pytest.mark.parametrize(
    "operator", [name for name, family in cases.FAMILY.items() if family in ("convolution", "matrix")]
)
def test_real_int8_kernels_agree_with_the_simulation(operator):
    case = cases.make("", operator, **SIZES | UNUSUAL)
    for backend in BACKENDS[1 + (case.family == "convolution") :]:
        np.testing.assert_allclose(output_of(case, "int8", backend), output_of(case, "int8_sim", "cpu"), atol=1e-5)


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_16_bit_kernels_are_real(precision, dtype):
    case = cases.make("", "linear", **SIZES)
    assert backends.prepare(case, cases.operands(case, 0), precision, "torch_cpu")().dtype == dtype


def test_the_simulated_precisions_follow_their_definitions():
    values = np.float32([0, -2.54, 0.011, 1.4, 1.42, 1e-9])
    assert list(backends.simulated(values, "int8_sim")) == pytest.approx([0, -2.54, 0.02, 1.4, 1.42, 0])
    assert list(backends.simulated(np.append(values, np.float32(900)), "shift_only")) == [
        0,
        -2,
        2**-7,
        1,
        2,
        2**-8,
        128,
    ]


def test_arithmetic_agrees_with_torchs_counter():
    from torch.utils.flop_counter import FlopCounterMode

    for operator in ("conv2d", "depthwise_conv2d", "matmul", "batch_matmul", "linear"):
        case = cases.make("", operator, **SIZES | UNUSUAL)
        with FlopCounterMode(display=False) as counter:
            output_of(case, "fp32", "torch_cpu")
        assert cases.arithmetic(case) == counter.get_total_flops()


def test_every_preset_has_four_to_seven_cases_that_run():
    assert (len(presets.PRESETS), len(cases.FAMILY)) == (36, 105)
    for name in presets.PRESETS:
        found = suite_file.parse(f"network_presets: [{name}]", "", ROOT).cases
        assert 4 <= len(found) <= 7 and found[0].precision_modes == ("fp32", "int8_sim", "shift_only")
        assert all(np.isfinite(output_of(case, "fp32", "cpu")).all() for case in found)


@pytest.mark.slow
def test_a_suite_writes_its_files_and_skips_what_is_not_there(tmp_path):
    result = run(tmp_path, SUITE, history=True)
    rows = summary(tmp_path / "out")
    assert list(rows[0])[:24] == COLUMNS.split()
    assert [row["name"] for row in rows] == ["product"] * 12 + ["relu_2"] * 4
    first, simulated, skipped = rows[0], rows[4], rows[3]
    assert float(first["throughput_ops_per_s"]) == pytest.approx(2 * 8 * 16 * 4 / float(first["latency_ms"]) * 1e3)
    assert (first["max_abs_error"], first["valid_runs"], first["energy_mj"], first["preprocess_ms"]) == (
        "0.0",
        "3",
        "",
        "",
    )
    assert 0 < float(simulated["mean_abs_error"]) < float(simulated["max_abs_error"]) < 0.1
    assert (skipped["latency_ms"], skipped["status"], "tvm_cpu" in skipped["reason"]) == ("", "skipped", True)
    assert list(result.table.status[8:11]) == ["skipped", "ok", "ok"] and list(result.table.simulated[3:9:2]) == [
        False,
        True,
        True,
    ]
    report = (tmp_path / "out/report.md").read_text()
    assert all(
        words in report for words in ("Backend ranking", "Bottlenecks", "greenprof suite ", result.system["cpu"])
    )
    (kept,) = (tmp_path / "out/runs").iterdir()
    assert all((kept / f"{name}_plot.png").read_bytes().startswith(b"\x89PNG") for name in ("latency", "error"))
    assert gp.load(kept / "suite.json").table.equals(result.table)


def test_energy_is_per_call_from_a_window_long_enough(tmp_path, powercap, clock):
    clock.tick_s = 0.001
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): 50}):
        run(tmp_path, "benchmarks: [{operator: exp, input_shape: 1000x1000}]")
    (row,) = summary(tmp_path / "out")
    assert float(row["power_w"]) == pytest.approx(50, rel=0.02)
    assert float(row["edp_mj_ms"]) == pytest.approx(float(row["energy_mj"]) * float(row["latency_ms"]))


def test_a_case_may_name_a_model_file(tmp_path):
    saved(onnx_model("float[n,8] x", "y = MatMul(x, w)", outputs="float[n,3] y", w=weight(8, 3)), tmp_path / "m.onnx")
    text = "backends: cpu, onnxruntime_cpu\n"
    text += "benchmarks: [{model: m.onnx, input_shape: [5, 8], precision_modes: [fp32, int8]}]"
    table = run(tmp_path, text).table
    assert list(table.status) == ["skipped", "ok"] * 2
    assert table.flops_per_s[1] * table.median_s[1] == pytest.approx(2 * 5 * 8 * 3)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffbenchmarks:\r\n- {name: no, operator: RELU, input_shape: [2, 10]}\r\n".encode(),
        "benchmarks:\n\u00a0 - {name: no, operator: relu, input_shape: ['2', 010]}\nseed:\n---\n".encode("utf-16"),
        b"usual: &u {operator: relu, input_shape: 2x10}\nbenchmarks:\n  - <<: *u  # caf\xe9\n    name: no",
        b"benchmarks:\n\t- name: no\n\t\toperator: relu\n\t  input_shape: [2, 10]",
        b"benchmarks:\n  name: no\n  operator: relu\n  input_shape: (2.0, 1e1)",
    ],
)
def test_files_as_people_save_them_work(text, tmp_path):
    assert run(tmp_path, text).table[["name", "inputs"]].values.tolist() == [["no", "2x10"]]


@pytest.mark.parametrize(
    ("merges", "strides"),
    [
        (["<<: *two"], [2]),
        (["<<: *two, stride: 5", "stride: 5, <<: *two"], [5, 5]),
        (["<<: [*two, *three]", "<<: [*three, *two]"], [2, 3]),
        (["<<: *two, <<: *three"], [2]),
        (["<<: [*two, *three, *two]"], [2]),
        (["<<: [*inherits, *overrides]", "<<: *overrides", "<<: *overrides"], [2, 4, 4]),
        (["<<: *two, stride: null", "<<: [{stride: null}, *three]", "<<: []"], [1, 3, 1]),
    ],
)
def test_own_keys_win_over_merged_ones_and_earlier_sources_over_later_ones(merges, strides):
    text = "two: &two {stride: 2}\nx-three: &three {stride: 3}\n"
    text += "x-inherits: &inherits {<<: *two}\nx-overrides: &overrides {<<: *two, stride: 4}\nbenchmarks:\n"
    text += "".join(f"- {{operator: relu, {merge}}}\n" for merge in merges)
    assert [case.stride for case in suite_file.parse(text, "", ROOT).cases] == strides


def test_a_case_that_merges_can_itself_be_merged_and_repeated():
    text = "benchmarks: [&a {<<: {operator: relu, axis: 1}, axis: 2}, {<<: *a}, *a]"
    assert [case.axis for case in suite_file.parse(text, "", ROOT).cases] == [2, 2, 2]


def test_top_level_keys_can_be_merged_and_those_for_reuse_are_ignored():
    plan = suite_file.parse(
        "quick: &quick {runs: 1}\nx-unused: 3\n<<: *quick\nbenchmarks: [{operator: relu}]", "", ROOT
    )
    assert plan.runs == 1


MERGE_BOMB = "x-0: &a0 {runs: 1}\n" + "".join(f"x-{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 60))
BOMB = "x-0: &a0 [1, 1]\n" + "".join(f"x-{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (SUITE.replace("warmup", "warm_up"), "line 2: .* Did you mean 'warmup'"),
        (SUITE.replace("MatMul", "matmull"), "line 7: .* Did you mean 'matmul'"),
        (SUITE.replace("int8_sim", "int8sim"), "line 11: .* Did you mean 'int8_sim'"),
        (SUITE.replace("16", "1.5"), "line 9: matrix_k must be a whole number"),
        (SUITE.replace("    matrix_n: 4\n", ""), "line 6: matmul needs matrix_n"),
        (SUITE.replace("16", "1e12"), "line 6: product needs about .* of memory"),
        (SUITE + "runs: 4", "line 13: runs is given twice"),
        (SUITE + "    axis: 7", "line 13: input_shape has no axis 7"),
        (SUITE + "\taxis: 1", "line 13: .* not tabs"),
        ("benchmarks: [{operator: pad, padding: 1e7}]", "of memory"),
        ("benchmarks: [{model: model.pt}]", "must be an .onnx file"),
        ("network_presets: [tiny_cn]", "Did you mean 'tiny_cnn'"),
        ("runs: !!python/object/apply:print [1]", "not allowed"),
        ("runs: 3", "needs from one"),
        (SUITE + "    <<: 3", "line 13: the merge key `<<` takes a mapping"),
        (SUITE + "    <<:\n    - {axis: 1}\n    - [2]", "line 15: the merge key `<<` takes a mapping"),
        (SUITE + "    <<:\n      axis: 1\n      axis: 2", "line 15: axis is given twice"),
        (SUITE + "    <<: {axis: 1}\n    axis: 1\n    axis: 2", "line 15: axis is given twice"),
        ("usual: &u {axis: 7}\n" + SUITE + "    <<: *u", "line 1: input_shape has no axis 7"),
        ("usual: &u {axes: 1}\n" + SUITE + "    <<: *u", "line 1: .* Did you mean 'axis'"),
        ("unused: &u {axis: 1}\n" + SUITE, "line 1: 'unused' is not a valid key for a suite"),
        (SUITE + "    x-note: 1", "line 13: 'x-note' is not a valid key for a case"),
        (MERGE_BOMB + "<<: *a59", "100,000 values"),
        ("&all {<<: *all}", "100,000 values"),
        (BOMB, "100,000 values"),
        ("benchmarks: &all [*all]", "100,000 values"),
        ("[" * 5000, "nested too deeply|not valid YAML"),
    ],
    ids=lambda value: value[:30] if "\n" not in value else "",
)
def test_a_wrong_file_is_refused_with_its_line_and_nothing_is_written(text, words, tmp_path):
    with pytest.raises(gp.GreenprofError, match=words):
        run(tmp_path, text)
    assert not (tmp_path / "out").exists()


def test_a_name_stays_text(tmp_path):
    run(tmp_path, f"benchmarks: [{{name: '={HOSTILE}', operator: relu}}]")
    assert summary(tmp_path / "out")[0]["name"] == f"'={HOSTILE}"
    assert "<b>" not in (tmp_path / "out/report.md").read_text()


def test_two_folders_are_compared_even_those_of_tinyedgebench(cli, tmp_path):
    for folder, lines in [("a", ["x,relu,fp32,cpu,3", "y,relu,fp32,cpu,1"]), ("b", ["x,relu,fp32,cpu,1.5"])]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "summary.csv").write_text(
            "\n".join(["name,operator,precision,backend,latency_ms", *lines])
        )
    assert cli("compare a b")[0] == 0
    both, gone = csv.DictReader(io.StringIO((tmp_path / "b/comparison.csv").read_text()))
    assert (float(both["speedup"]), gone["speedup"], gone["reason"]) == (2, "", "It is only in a.")
    assert "2.00×" in (tmp_path / "b/comparison.md").read_text()
    assert cli("compare b a --budget", "median_s < +5%")[0] == 1


def test_the_wizard_asks_again_then_writes_and_runs_a_suite(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("matmull\nmatmul\n4 4\n4 8 2\nfp32\n\n2\n\n\n"))
    status, printed, _ = cli("wizard")
    assert (status, "Did you mean 'matmul'" in printed) == (0, True)
    assert cli("suite suite.yaml --output-dir again")[0] == 0
    assert [summary(tmp_path / name)[0]["input_description"] for name in ("results", "again")] == ["4x8, 8x2"] * 2
