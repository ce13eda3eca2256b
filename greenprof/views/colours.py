"""Colours that suit both light and dark pages."""

GREEN, BLUE, AMBER, VIOLET, RED, TEAL, PINK = PALETTE = [
    "#2e9e6b",
    "#4a8fdb",
    "#e39a2d",
    "#a577d6",
    "#e0685c",
    "#35b0bd",
    "#c77aa3",
]
GREY = "#a9b1ba"
SAND = "#c4b8a0"
INK = "#7f8791"
