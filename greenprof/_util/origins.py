"""Tells whose code a file holds: the user's, a library's, or plumbing that says nothing about the work."""

import functools
import os
import re
import sys
import sysconfig
from types import FrameType

_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]([^/\\.]+)")
_WRAPPER = re.compile(r"\.<locals>\.(_?wrapper\w*|_?wrapped\w*|decorate_\w+|inner|_fn|_use_grad|new_func|forward)$")


@functools.lru_cache(maxsize=4096)
def package_of(file: str) -> str | None:
    """Gives the installed package that a file is in, "python" for the standard library, or None for the user's code."""
    if installed := _INSTALLED.findall(file):
        return str(installed[-1])
    if file.startswith(("<frozen ", sysconfig.get_paths()["stdlib"] + os.sep)):
        return "python"
    return None


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    return package_of(file) is None and not file.startswith(_OURS)


def operators_caller() -> FrameType:
    """Gives the frame whose line ran the current operator. Call it from inside a dispatch mode."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return frame


def is_plumbing(name: str, file: str) -> bool:
    """Says whether a function is a library's decorator, an import, or on the way from `module(x)` to `forward`."""
    if package_of(file) is None:
        return False
    is_module_call = name.startswith("Module._") and "call_impl" in name
    return is_module_call or file.startswith("<frozen importlib") or bool(_WRAPPER.search(name))
