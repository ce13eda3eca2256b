"""Writes docs/reference.md from the docstrings, so that each fact stands once."""

import inspect
import re
import textwrap
from pathlib import Path

import greenprof as gp
from greenprof.notebook.magics import CellProfiler
from greenprof.results.result import Result

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference.md"
OPENING = """# Reference

`make docs` writes this page from the docstrings, so `gp.profile?` in a notebook says the same.
Only these names are public. The examples assume `import greenprof as gp`, a torch `model` and a `batch` of inputs."""
ITEM = re.compile(r"([a-z_0-9]+(?:, [a-z_0-9]+)*): (.*)", re.DOTALL)


def as_markdown(docstring):
    """Turns `name: meaning` lines into a list, and examples and indented usage into code blocks."""
    blocks = []
    for paragraph in inspect.cleandoc(docstring).split("\n\n"):
        if paragraph.startswith(">>>"):
            blocks.append(f"```pycon\n{paragraph.replace('  # doctest: +SKIP', '')}\n```")
        elif ITEM.match(paragraph):
            items = (ITEM.match(item).groups() for item in re.split(r"\n(?! )", paragraph))
            blocks.append("\n".join(f"- `{names.replace(', ', '`, `')}`: {meaning}" for names, meaning in items))
        elif re.match(r" +%|%\w+ \[|NAME ", paragraph):
            blocks.append(f"```text\n{textwrap.dedent(paragraph)}\n```")
        else:
            blocks.append(paragraph)
    return "\n\n".join(blocks)


def call_of(name, function):
    """Writes a signature without its types, as a caller would."""
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    plain = inspect.Signature([one.replace(annotation=one.empty) for one in parameters])
    return name + re.sub(r"=<[^>]*>", "=...", str(plain))


def methods_of(kind):
    for name in dir(kind):
        is_own = kind is Result or not hasattr(Result, name)
        if not name.startswith("_") and is_own and inspect.isfunction(method := getattr(kind, name)):
            yield f"**`{call_of(name, method)}`**\n\n{as_markdown(method.__doc__)}"


def sections():
    public = {name: getattr(gp, name) for name in gp.__all__ if not name.startswith("_")}
    results = {name: one for name, one in public.items() if isinstance(one, type) and issubclass(one, Result)}
    errors = {name: one for name, one in public.items() if name.endswith("Error")}
    yield from (OPENING, "## Magics", "Run `%load_ext greenprof` first.")
    for name in ("greenprofile", "greenprof", "greenreport"):
        yield from (f"### %{name}", as_markdown(getattr(CellProfiler, name).__doc__))
    yield "## Functions and callbacks"
    for name in sorted(public.keys() - results.keys() - errors.keys(), key=lambda name: (name[0].isupper(), name)):
        call = call_of(name, public[name].__init__ if isinstance(public[name], type) else public[name])
        yield from (f"### {name}", f"```py\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```")
        yield as_markdown(public[name].__doc__)
    yield "## Results"
    for name, kind in {"Every result": Result, "Run": gp.Run, **results}.items():
        yield from (f"### {name}", as_markdown(kind.__doc__), *methods_of(kind))
    yield "## Errors"
    yield "\n".join(f"- `{name}`: {' '.join(kind.__doc__.split())}" for name, kind in errors.items())


def page():
    return "\n\n".join(sections()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
