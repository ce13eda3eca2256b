"""Which CSS of an output a report keeps."""

import bs4
import pytest

from greenprof.reports.css import inline_stylesheets, safe_style, safe_value


@pytest.mark.parametrize(
    ("style", "kept"),
    [
        ("COLOR: red; position: fixed", "color:red"),
        ("color: red !important", "color:red !important"),
        ('font-family: "a;b"; width: calc(1px + 2%)', 'font-family:"a;b";width:calc(1px + 2%)'),
        ("/* a: b; */ color: rgb(1, 2, 3)", "color:rgb(1, 2, 3)"),
        ("fill: url(#a); stroke: url('#b')", "fill:url(#nb-a);stroke:url(#nb-b)"),
        ("background: url(a.png); color: red", "color:red"),
        (r"background: u\72l(a.png)", ""),
        ("background: linear-gradient(red, image-set('a.png' 1x))", ""),
        ('font-family: "open', ""),
        ("width: " + "calc(" * 5000, ""),
        ("width: " + "9" * 5000 + "px", ""),
    ],
    ids=lambda text: text[:30],
)
def test_only_declarations_that_load_nothing_stay(style, kept):
    assert safe_style(style) == kept


@pytest.mark.parametrize(
    ("value", "kept"),
    [("M0-1L.5.5", "M0-1L.5.5"), ("translate(1-2)", "translate(1-2)"), ("url(#a)", "url(#nb-a)"), ("url(b#a)", None)],
)
def test_an_svg_attribute_keeps_its_spelling_unless_it_refers_to_something(value, kept):
    assert safe_value(value) == kept


def test_rules_reach_their_elements_past_at_rules_and_braces_in_strings():
    rules = """@media print { @supports (a: b) { @layer c { p { color: blue } } } }
        i::before { content: "}" } :is(p, b) { color: red; overflow: hidden }"""
    soup = bs4.BeautifulSoup(f"<style>{rules}</style><p></p><b style='gap:0'></b><i></i>", "html.parser")
    inline_stylesheets(soup)
    assert [safe_style(tag.get("style", "")) for tag in soup] == ["color:red", "color:red;gap:0", ""]
