"""Runs the manual's examples, and puts their real output and pictures into it. It also writes the sample report.

After a python block, a picture shows the block's last value, and an `output` block gets what it printed.
Give the names of pages to make only those. It needs Chromium.
"""

import ast
import contextlib
import io
import linecache
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from playwright.sync_api import sync_playwright

import greenprof as gp

DOCS = Path(__file__).resolve().parent.parent / "docs"
EXAMPLE = re.compile(
    r"(?P<block>```python\n(?P<code>.*?)```\n)(?:\n!\[[^\]]*\]\((?P<picture>[^)]+)\)|(?P<output>\n```output\n.*?```))?",
    re.DOTALL,
)
WIDTH_PX, TALLEST_PX = 900, 640


def value_of(code, names):
    """Runs a block as a notebook's cell, with its source on record so that profiles can quote it."""
    file = Path("example.py").absolute()
    file.write_text(file.read_text() + code if file.exists() else code)
    linecache.checkcache()
    tree = ast.increment_lineno(ast.parse(code), file.read_text().count("\n") - code.count("\n"))
    last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, file, "exec"), names)
    return last and eval(compile(ast.Expression(last), file, "eval"), names)


def photograph(result, path, tab):
    tab.set_content(result.to_html())
    tab.get_by_role("tab").first.wait_for()
    height = min(TALLEST_PX, tab.locator("body").bounding_box()["height"] + 24)
    tab.screenshot(path=path, clip={"x": 0, "y": 16, "width": WIDTH_PX, "height": height})


def refresh(page, tab):
    """Runs one page, and gives the results that it shows."""
    names, shown = {"__name__": "__main__"}, []

    def with_its_outcome(match):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            value = value_of(match["code"], names)
        if match["picture"]:
            shown.append(value)
            photograph(value, page.parent / match["picture"], tab)
        lines = "\n".join(textwrap.fill(line, 110) for line in printed.getvalue().splitlines())
        return f"{match['block']}\n```output\n{lines}\n```" if match["output"] else match[0]

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        page.write_text(EXAMPLE.sub(with_its_outcome, page.read_text()))
    return shown


def make(name):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": WIDTH_PX, "height": 800}, device_scale_factor=1.5)
        results = refresh(DOCS / "start.md" if name == "start" else DOCS / "guides" / f"{name}.md", tab)
    if name == "start":
        gp.report(results, DOCS / "sample-report.html", title="Does a fused optimizer speed up fine-tuning?")


if len(sys.argv) == 2:
    make(sys.argv[1])
else:  # each page gets a process of its own, as its reader would give it
    for name in sys.argv[1:] or ["start", *(page.stem for page in sorted(DOCS.glob("guides/*.md")))]:
        subprocess.run([sys.executable, __file__, name], check=True)
