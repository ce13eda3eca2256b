"""Every file format that a result can be written in. An exporter is one function here, marked with `@exporter`."""

from collections.abc import Callable

from greenprof._util.files import Destination, PathLike, as_path
from greenprof.results.result import Result, as_json
from greenprof.views import export_csv, export_trace
from greenprof.views.pages.registry import page_of
from greenprof.views.renderers import document, text_markdown

Exporter = Callable[[Result, str], str]  # from a result, and the name of the frame that was asked for

# By the ending of their files, which is how the command line's --output finds them.
EXPORTERS: dict[str, Exporter] = {}


def export(result: Result, file_format: str, path: PathLike | None, table: str) -> str:
    text = EXPORTERS[file_format](result, table)
    if path is not None:
        Destination(as_path(path), file_format).write(text)
    return text


def exporter(file_format: str) -> Callable[[Exporter], Exporter]:
    return lambda function: EXPORTERS.setdefault(file_format, function)


@exporter("json")
def to_json(result: Result, table: str) -> str:
    return as_json(result)


@exporter("csv")
def to_csv(result: Result, table: str) -> str:
    frame = getattr(result, table)
    frame = frame.reset_index(drop=frame.index.name is None)
    if table == "summary":
        frame.insert(0, "name", result.name)
    return export_csv.as_csv(frame)


@exporter("md")
def to_markdown(result: Result, table: str) -> str:
    return text_markdown.as_markdown(page_of(result))


@exporter("html")
def to_html(result: Result, table: str) -> str:
    return document.render(page_of(result))


@exporter("trace")
def to_trace(result: Result, table: str) -> str:
    return export_trace.as_trace(result)
