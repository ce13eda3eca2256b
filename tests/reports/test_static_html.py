"""How a report shows the Markdown and the outputs of ordinary notebooks."""

import base64
import io
import unicodedata

import bs4
import nbformat
import pandas as pd
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from playwright.sync_api import expect

import greenprof as gp
from greenprof.results.embedding import MIME, pack
from tests.support.basics import HOSTILE, sleep_profiled
from tests.support.kernels import WIDGET

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
FAR = "http://example.invalid"


@pytest.fixture
def report(tmp_path):
    def report(*cells, metadata=None, **options):
        nbformat.write(new_notebook(cells=list(cells), metadata=metadata or {}), tmp_path / "n.ipynb")
        return gp.report(tmp_path / "n.ipynb", **options)

    return report


@pytest.fixture
def shown(report):
    """The report's cells, without their code."""

    def shown(*cells, **options):
        page = bs4.BeautifulSoup(io.BytesIO(report(*cells, **options).read_bytes()), "html.parser")
        for code in page.select(".nb-code"):
            code.decompose()
        return bs4.BeautifulSoup("".join(map(str, page.select(".nb-cell"))), "html.parser")

    return shown


def displaying(data, metadata=None):
    return new_code_cell("x", outputs=[new_output("display_data", data=data, metadata=metadata or {})])


def printing(*texts):
    return new_code_cell("x", outputs=[new_output("stream", name="stdout", text=text) for text in texts])


def missing(page):
    return " ".join(note.text for note in page.select(".nb-missing"))


@pytest.mark.parametrize(
    "source", ["![plot](attachment:größe.png)", '<img src="attachment:größe.png">', "![plot](my%20plot.png)"]
)
def test_attachments_and_files_beside_the_notebook_are_embedded(shown, source, tmp_path):
    (tmp_path / "my plot.png").write_bytes(base64.b64decode(PNG))
    page = shown(new_markdown_cell(source, attachments={"größe.png": {"image/png": PNG}}))
    assert page.img["src"] == f"data:image/png;base64,{PNG}"


@pytest.mark.parametrize("name", ["attachment:gone.png", "gone.png", f"{FAR}/a.png", "notes.txt", "../outside.png"])
def test_any_other_picture_is_named_in_its_place(shown, name, tmp_path):
    (tmp_path / "notes.txt").write_text("private")
    (tmp_path.parent / "outside.png").write_bytes(base64.b64decode(PNG))
    page = shown(new_markdown_cell(f"![a plot]({name})"))
    assert (page.img, missing(page)) == (None, f'The picture "a plot" is left out: {name}')


@pytest.mark.parametrize(
    ("texts", "seen"),
    [
        (["loss 0.9\rloss 0.1\r"], "loss 0.1"),
        (["\r1 of 3", "\r2 of 3", "\r3 of 3\n", "done"], "3 of 3\ndone"),
        (["abcdef\rxy"], "xycdef"),
        (["abcdef\r\x1b[Kxy"], "xy"),
        (["a\r\nb"], "a\nb"),
        (["step 1\b2"], "step 2"),
        (["\x1b[32m10%\x1b[0m\r\x1b[32m99%\x1b[0m"], "99%"),
        ([HOSTILE], HOSTILE),
    ],
)
def test_printed_text_is_what_jupyter_shows_last(shown, texts, seen):
    assert [block.text.strip() for block in shown(printing(*texts)).select("pre")] == [seen]


@pytest.mark.parametrize(
    "cell",
    [
        displaying({"text/latex": r"$\frac{a}{b}$", "text/plain": "<IPython.core.display.Math object>"}),
        displaying({"text/latex": r"\frac{a}{b}"}),
        displaying({"text/markdown": r"$\frac{a}{b}$"}),
        new_markdown_cell(r"$$\frac{a}{b}$$"),
        new_markdown_cell(r"# $\frac{a}{b}$"),
        new_markdown_cell("<div>\n$\\frac{a}{b}$\n</div>"),
        new_markdown_cell("\\begin{equation}\n\\frac{a}{b}\\label{one}\n\\end{equation}"),
        new_markdown_cell(r"$\def\top{a}\newcommand{\by}[1]{\frac{\top}{#1}}\DeclareMathOperator*{\f}{f}$ $\by{b}$"),
    ],
)
def test_formulas_are_typeset(shown, cell):
    page = shown(cell)
    assert (page.mfrac.text, page.text.strip()) == ("ab", "ab")


@pytest.mark.parametrize(
    ("tex", "text"), [(r"\arg\max_x f", "argmaxxf"), (r"V \tag{1}", "V(1)"), (r"\require{cancel} a \notag", "a")]
)
def test_what_mathjax_knows_is_typeset(shown, tex, text):
    formula = shown(new_markdown_cell(f"$${tex}$$")).math
    assert formula.text == text and bool(formula.mspace) == ("tag{" in tex)


def test_aligned_formulas_keep_their_rows(shown):
    page = shown(new_markdown_cell(r"$$\begin{aligned} a &= 1 \\ b &< 2 \end{aligned}$$"))
    assert [[cell.text for cell in row("mtd")] for row in page("mtr")] == [["a", "=1"], ["b", "<2"]]


def test_what_is_no_formula_stays_text(shown):
    page = shown(new_markdown_cell(r"From $5 to $10, \$a\$, `$b$`, $\text{<b>c</b>}$ and $\frac{d$"))
    assert page.text.startswith(r"From $5 to $10, $a$, $b$, <b>c</b> and \frac{d")
    assert (page.b, missing(page)) == (None, "This formula could not be typeset.")


def test_json_is_shown(shown):
    page = shown(displaying({"application/json": {"größe": [1]}, "text/plain": "<IPython.core.display.JSON object>"}))
    assert "".join(page.text.split()) == '{"größe":[1]}'


PLOTLY = {"data": [{"type": "bar"}], "layout": {"title": {"text": "Loss"}}}
FAR_CHART = {"mark": "point", "data": {"url": f"{FAR}/a.csv"}}


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ({"application/vnd.plotly.v1+json": PLOTLY}, 'The Plotly figure "Loss" (bar) is left out'),
        ({"application/vnd.vegalite.v5+json": FAR_CHART}, "Altair chart is left out"),
        ({"application/javascript": "1", "text/plain": "<Javascript object>"}, "script is left out"),
        ({"text/html": "<div></div><script>draw()</script>"}, "script is left out"),
        ({"text/html": f'<iframe src="{FAR}"></iframe>'}, f"page is left out: {FAR}"),
        ({"text/html": f'<video><source src="{FAR}/a.mp4"></video>'}, "recording is left out"),
        ({"application/pdf": "AAAA"}, "application/pdf is left out"),
        ({WIDGET: {"model_id": "a"}, "text/plain": "IntSlider(value=0)"}, "A widget (IntSlider)"),
        ({WIDGET: {"model_id": "a"}, "text/plain": "  0%|   | 0/20 [00:00<?, ?it/s]"}, "progress bar is left out"),
        ({WIDGET: {"model_id": "a"}, "text/plain": "(A widget for comparing results.)"}, "gp.compare([first, second])"),
        ({"application/vnd.plotly.v1+json": {"data": 3}}, "could not be read"),
    ],
)
def test_what_is_left_out_has_a_placeholder_and_nothing_else(shown, data, said):
    page = shown(displaying(data))
    assert said in missing(page)
    assert page.text.strip() == missing(page)


def test_a_picture_stands_in_for_a_plot_that_needs_a_script(shown):
    data = {"application/vnd.plotly.v1+json": PLOTLY, "text/html": "plot<script></script>", "image/png": PNG}
    page = shown(displaying(data, {"image/png": {"width": 320}}))
    assert (page.img["width"], page.text) == ("320", "")


@pytest.mark.parametrize("text", ["Comparing            00:00", "(Tabs in a running notebook: Layers)"])
def test_the_widgets_of_an_earlier_release_leave_nothing(shown, text):
    assert shown(displaying({WIDGET: {"model_id": "a"}, "text/plain": text})).text == ""


def test_the_viewers_outputs_are_skipped(shown):
    assert shown(displaying({"text/html": "tabs"}, {MIME: {"viewer": True}})).text == ""


@pytest.mark.parametrize("is_colabs", [False, True])
def test_saved_widgets_show_their_last_state_but_no_password(shown, is_colabs):
    states = {
        "box": ("HBox", {"children": ["IPY_MODEL_bar", "IPY_MODEL_count", "IPY_MODEL_token"]}),
        "bar": ("FloatProgress", {"value": 20, "max": 20}),
        "count": ("HTML", {"value": "20/20"}),
        "token": ("Password", {"value": "hunter2"}),
    }
    models = {key: {"model_name": f"{kind}Model", "state": state} for key, (kind, state) in states.items()}
    saved = {"application/vnd.jupyter.widget-state+json": models if is_colabs else {"state": models}}
    page = shown(displaying({WIDGET: {"model_id": "box"}, "text/plain": "0%| | 0/20"}), metadata={"widgets": saved})
    assert page.progress["value"] == page.progress["max"]
    assert page.text == "20/20A widget (Password) works only in a running notebook."


@pytest.mark.slow
def test_progress_in_a_notebook_that_is_run_shows_once_and_finished(shown):
    sources = [
        "for i in range(50): print(f'\\r{i} of fifty', end='', flush=True)",
        "from tqdm.auto import trange\nfor _ in trange(2):\n    for _ in trange(3, leave=False): pass",
        "from greenprof._util import progress_bar as bars\nbars.SHOW_AFTER_S = 0\n"
        "with bars.progress('Comparing') as report: report(0.5, 'warming up')",
    ]
    redrawn, widgets, own = shown(*map(new_code_cell, sources), execute=True).select(".nb-cell")
    assert (redrawn.text.strip(), own.text) == ("49 of fifty", "")
    assert (len(widgets("progress")), "2/2" in widgets.text, missing(widgets)) == (1, True, "")


def test_a_result_counts_once_when_it_is_renamed_or_lies_inside_another(report, clock):
    with gp.profile() as outer:
        inner = sleep_profiled(1)
        clock.sleep(1)
    later = sleep_profiled(3)
    outer.started_at, inner.started_at, later.started_at = 100.0, 100.0, 102.0  # the calendar is not simulated
    cells = [displaying({MIME: pack(run)}) for run in (inner, outer, later)]
    later.name = "renamed"
    later.notes.append("A note")
    page = report(*cells, displaying({MIME: pack(later)})).read_text()
    assert ("in 2 profiles" in page, "5.00 s" in page) == (True, True)


@pytest.mark.browser
def test_looks_are_kept_while_nothing_runs_loads_or_leaves_its_place(report, tab):
    styled = pd.DataFrame({"a": [1, 22]}).style.highlight_max(color="rgb(1, 2, 3)").to_html()
    text = """- [x] done

[Down](#Größe) <img alt="sized" src="attachment:a.png" width="300">
<svg viewBox="0 0 2 1" width="80"><rect width="2" height="1" fill="red"/></svg>

## Größe"""
    unruly = f"""<style>@import "{FAR}/a.css"; h1, body {{display: none}} p {{background: url({FAR}/b)}}</style>
<p class="gp-chart" style="position: fixed; background: image-set('{FAR}/c' 1x)" onclick="x()">kept</p>
<link rel="stylesheet" href="{FAR}/d.css"><a href="javascript:x()">link</a><img src="x" srcset="{FAR}/e" onerror="x()">
<svg onload="x()"><image href="{FAR}/f"/><use href="{FAR}/g#a"/><rect fill="url({FAR}/h#a)" width="9" height="9"/></svg>
<video src="data:video/mp4;base64,AAAA" poster="{FAR}/i"></video><script>x()</script>"""
    cells = [new_markdown_cell(text, attachments={"a.png": {"image/png": PNG}})]
    cells += [displaying({"text/html": markup}) for markup in (styled, unruly)]
    cells += [new_markdown_cell("$$" + "a + " * 80 + "b$$"), printing("wide" * 200)]
    tab.goto(report(*cells).as_uri())

    expect(tab.get_by_role("cell", name="22")).to_have_css("background-color", "rgb(1, 2, 3)")
    expect(tab.get_by_role("checkbox")).to_be_checked()
    assert tab.get_by_alt_text("sized").bounding_box()["width"] == 300
    assert tab.locator(".nb-text rect").bounding_box()["height"] == 40
    tab.get_by_text("Down").click()
    expect(tab.locator(":target")).to_have_text("Größe")
    expect(tab.locator("h1")).to_be_visible()
    expect(tab.get_by_text("kept")).to_have_css("position", "static")
    assert tab.get_by_text("link", exact=True).get_attribute("href") is None
    tab.set_viewport_size({"width": 390, "height": 800})
    assert tab.evaluate("document.documentElement.scrollWidth") == 390
    assert (tab.outside_requests, tab.errors) == ([], [])


@pytest.mark.parametrize(
    "source",
    [
        "<!-- <b>private</b> -->",
        "<!-- private -> $x$ -->",
        '<div>\n<!--\n<img src="a">\nprivate\n-->\n</div>',
        '<div title="a > private">$x$</div>',
    ],
)
def test_comments_and_attributes_stay_unseen(shown, source):
    text = shown(new_markdown_cell(f"{source}\n\npublic")).text
    assert ("private" in text, "public" in text) == (False, True)


@pytest.mark.parametrize(
    ("tex", "names"),
    [
        (r"\boldsymbol{\theta 2}", ["MATHEMATICAL BOLD ITALIC SMALL THETA", "MATHEMATICAL BOLD DIGIT TWO"]),
        (r"\mathbf{Wx}", ["MATHEMATICAL BOLD CAPITAL W", "MATHEMATICAL BOLD SMALL X"]),
        (r"\mathbb R \mathbb{1}", ["DOUBLE-STRUCK CAPITAL R", "MATHEMATICAL DOUBLE-STRUCK DIGIT ONE"]),
        (r"\& \backslash", ["AMPERSAND", "REVERSE SOLIDUS"]),
    ],
)
def test_a_formulas_fonts_are_unicode_letters(shown, tex, names):
    assert list(map(unicodedata.name, shown(new_markdown_cell(f"${tex}$")).math.text)) == names


@pytest.mark.parametrize("tex", [r"\unknown{x}", r"\begin{tabular}{lr} a & b \end{tabular}"])
def test_a_formula_with_an_unknown_command_is_shown_as_its_source(shown, tex):
    page = shown(new_markdown_cell(f"$${tex}$$"))
    assert (page.code.text, "could not be typeset" in missing(page)) == (tex, True)


@pytest.mark.parametrize(
    ("data", "selector"),
    [
        ({"text/html": '<div style="height:9px;background:red"></div>'}, "[style*=red]"),
        ({"text/html": "<p>Loss $x^2$</p>"}, "p msup"),
        ({"text/html": "<button>Go</button> on"}, ".nb-missing"),
        ({"text/html": "<svg><foreignObject><div>label</div></foreignObject></svg>"}, ".nb-missing"),
        ({"application/pdf": "AAAA", "text/plain": "<Figure size 640x480 with 1 Axes>"}, ".nb-missing"),
        ({"text/html": "<style>.a {display: none}</style><p class=a>x</p><p>y</p>"}, "p[style='display:none']"),
    ],
)
def test_an_output_is_shown_as_in_jupyter_or_said_to_be_left_out(shown, data, selector):
    assert len(shown(displaying(data)).select(selector)) == 1
