"""The files that a suite writes, and the copies that its history keeps."""

import datetime
import itertools
from collections.abc import Sequence
from pathlib import Path

from greenprof._util.files import Destination, numbered, write_atomically
from greenprof.errors import FileError
from greenprof.results.loading import load_saved
from greenprof.results.records.notes import warning
from greenprof.results.result import add_notes, as_json
from greenprof.results.suite import Suite
from greenprof.suites import summary_csv
from greenprof.views.charts import drawing, rendering
from greenprof.views.page import Chart
from greenprof.views.pages import suite

_PLOTS = {"latency_plot.png": "median_s", "error_plot.png": "mean_abs_error"}


def usual() -> Path:
    """The folder for a suite that names none: results, or results-2 if that holds another program's files."""
    folders = (folder for folder in numbered(Path("results")) if folder.is_dir() or not folder.exists())
    return next(folder for folder in folders if not any(one.obstacle() for one in _destinations(folder).values()))


def check(folder: Path, inputs: Sequence[Path] = ()) -> None:
    for destination in _destinations(folder, inputs).values():
        if obstacle := destination.obstacle():
            reason = obstacle.partition(". ")[0]
            raise FileError(f"Cannot write {destination.path}: {reason}. Give another output_dir, or move that file.")
        destination.check()


def _destinations(folder: Path, inputs: Sequence[Path] = ()) -> dict[str, Destination]:
    """A suite.json that greenprof wrote vouches for the other files that a suite writes beside it."""
    try:
        is_ours = (folder / "suite.json").is_file() and isinstance(load_saved(folder / "suite.json"), Suite)
    except FileError:
        is_ours = False
    names = ("suite.json", "summary.csv", "report.md", *_PLOTS)
    return {name: Destination(folder / name, inputs=inputs, is_vouched_for=is_ours) for name in names}


def write(result: Suite, source: str, *, keep: bool) -> Path:
    """Gives the folder of the copy that is kept, or else the output folder."""
    plots: dict[str, bytes] = {}
    try:
        plots = {name: _png(suite.bar_chart(result, tag, 60)) for name, tag in _PLOTS.items()}
    except drawing.DrawingError as error:
        add_notes(result, [warning("plots_missing", f"The plots are left out. {error}")])
    files: dict[str, str | bytes] = {
        "suite.json": as_json(result),  # first, so that it vouches for whatever a killed process leaves
        "summary.csv": summary_csv.render(result.records.table, summary_csv.SUMMARY),
        "report.md": result.to_markdown() + "".join(f"\n![{name}]({name})\n" for name in plots),
        **plots,
    }
    folders = [Path(result.output_dir or ".")]
    if keep:
        folders.append(_new_history_folder(folders[0]))
        write_atomically(folders[-1] / "suite.yaml", source)
    for folder in folders:
        destinations = _destinations(folder)
        for name, content in files.items():
            destinations[name].write(content)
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
