"""Defines `suite()`, which runs a suite file or shows the form for one."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, overload

from greenprof._util.arguments import check_flag
from greenprof._util.files import PathLike, as_path, decoded, opened
from greenprof._util.progress_bar import progress
from greenprof.results.history import remember
from greenprof.results.suite import Suite
from greenprof.suites import output_folder, running, suite_file

if TYPE_CHECKING:
    from greenprof.suites.form import Form


@overload
def suite(
    path: PathLike, *, output_dir: PathLike | None = None, history: bool = False, energy: bool = True
) -> Suite: ...
@overload
def suite(
    path: None = None, *, output_dir: PathLike | None = None, history: bool = False, energy: bool = True
) -> Form: ...
def suite(
    path: PathLike | None = None, *, output_dir: PathLike | None = None, history: bool = False, energy: bool = True
) -> Suite | Form:
    """Times single operators from a YAML file in TinyEdgeBench's format, writes the output files, and gives a `Suite`.

    path: the suite file. Without one, it gives a form, whose `result` attribute is what it shows.
    output_dir: where to write, in place of the file's own setting.
    history: whether to keep a copy in `runs/<timestamp>` there.
    energy: whether to read the energy sensors.

    >>> _ = pathlib.Path("suite.yaml").write_text("benchmarks: [{name: activation, operator: relu}]")
    >>> gp.suite("suite.yaml").table.status[0]
    'ok'
    """
    check_flag("history", history)
    if path is None:
        from greenprof.suites.form import Form

        return Form(as_path(output_dir or output_folder.usual()), energy=energy)
    path = as_path(path)
    with opened(path) as file:
        text = decoded(file.read(4 * suite_file.MOST_BYTES + 4))
    plan = suite_file.parse(text, str(path), path.parent)
    in_the_file = plan.output_dir and plan.output_dir.replace("\\", os.sep)
    folder = as_path((in_the_file or output_folder.usual()) if output_dir is None else output_dir)
    output_folder.check(folder, [path])
    command = running.command_for(str(path), None if output_dir is None else folder, history=history, energy=energy)
    with progress(path.name) as report:
        result = running.run(plan, report, name=path.stem, folder=folder, command=command, energy=energy)
    output_folder.write(result, text, keep=history)
    remember(result)
    return result
