"""`suite()`."""

import os
import shlex
from typing import Any

from greenprof._util.arguments import check_flag
from greenprof._util.files import PathLike, as_path, decoded, opened
from greenprof.benchmarking.progress_bar import progress
from greenprof.results.history import remember
from greenprof.suites import output_folder, suite_file
from greenprof.suites.running import run
from greenprof.suites.suite_file import MOST_BYTES


def suite(
    path: PathLike | None = None, *, output_dir: PathLike | None = None, history: bool = False, energy: bool = True
) -> Any:
    """Run a TinyEdgeBench YAML file, write its output files, and give a `Suite`. With no path, a form for making one.

    output_dir: in place of the file's.
    history: also keep a copy in runs/<timestamp> there.
    """
    check_flag("history", history)
    if path is None:
        from greenprof.suites.form import Form

        return Form(as_path(output_dir or output_folder.usual()), energy)
    path = as_path(path)
    with opened(path) as file:
        text = decoded(file.read(4 * MOST_BYTES + 4))
    plan = suite_file.parse(text, str(path), path.parent)
    in_the_file = plan.output_dir and plan.output_dir.replace("\\", os.sep)
    folder = as_path((in_the_file or output_folder.usual()) if output_dir is None else output_dir)
    output_folder.check(folder, [path])
    options = [] if output_dir is None else ["--output-dir", str(folder)]
    if history:
        options.append("--history")
    if not energy:
        options.append("--no-energy")
    with progress(path.name) as report:
        result = run(plan, path.stem, folder, shlex.join(["greenprof", "suite", str(path), *options]), energy, report)
    output_folder.write(result, text, keep=history)
    remember(result)
    return result
