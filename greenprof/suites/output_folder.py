"""The files that a suite writes, and the copies that its history keeps."""

import datetime
import itertools
from pathlib import Path

from greenprof.files import check_not_read_only, write_atomically
from greenprof.results.records.notes import warning
from greenprof.results.result import add_notes
from greenprof.results.suite import Suite
from greenprof.suites import summary_csv
from greenprof.views import suite_page
from greenprof.views.charts import drawing, rendering
from greenprof.views.page import Chart

_PLOTS = {"latency_plot.png": "median_s", "error_plot.png": "mean_abs_error"}


def check_writable(folder: Path) -> None:
    write_atomically(probe := folder / ".greenprof-probe", "")
    probe.unlink()
    for name in ("summary.csv", "report.md", "suite.json", *_PLOTS):
        check_not_read_only(folder / name)


def write(result: Suite, source: str, *, keep: bool) -> Path:
    """Gives the folder of the copy that is kept, or else the output folder."""
    plots: dict[str, bytes] = {}
    try:
        plots = {name: _png(suite_page.bar_chart(result, tag, 60)) for name, tag in _PLOTS.items()}
    except drawing.DrawingError as error:
        add_notes(result, [warning("plots_missing", f"The plots are left out. {error}")])
    files: dict[str, str | bytes] = {
        "summary.csv": summary_csv.render(result.records.table, summary_csv.SUMMARY),
        "report.md": result.to_markdown() + "".join(f"\n![{name}]({name})\n" for name in plots),
        **plots,
    }
    folders = [Path(result.output_dir or ".")]
    if keep:
        folders.append(_new_history_folder(folders[0]))
        write_atomically(folders[-1] / "suite.yaml", source)
    for folder in folders:
        for name, content in files.items():
            write_atomically(folder / name, content)
        result.save(folder / "suite.json")
    return folders[-1]


def earlier(folder: Path) -> list[Path]:
    """The runs that were kept, newest first."""
    return sorted((file.parent for file in folder.glob("runs/*/summary.csv")), reverse=True)


def _png(chart: Chart) -> bytes:
    return drawing.worker().call(rendering.png, chart.build, f"{chart.title}. {chart.caption}")


def _new_history_folder(output: Path) -> Path:
    stamp = datetime.datetime.now().strftime("%Y%m%d-%H%M%S")
    paths = (output / "runs" / (f"{stamp}-{number}" if number else stamp) for number in itertools.count())
    return next(path for path in paths if not path.exists())
