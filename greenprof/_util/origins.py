"""Tells whose code a file holds: the user's, a library's, or plumbing that says nothing about the work."""

import contextlib
import functools
import os
import re
import sys
import sysconfig
from pathlib import Path, PureWindowsPath
from types import FrameType

GENERATED = "generated code"
_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]([^/\\.]+)")
_CELL = re.compile(r"[/\\]ipykernel_\d+[/\\]|^<ipython-input")
_TYPED_IN = re.compile(r"<(stdin|console|input|i?python-input|timed |magic-|doctest|pyshell)")
_WAITS = {
    "threading.py": ("wait", "join", "_wait_for_tstate_lock", "acquire", "__enter__"),
    "selectors.py": ("select",),
    "thread.py": ("_worker",),
    "threads.py": ("to_thread",),
    "pool.py": ("worker", "_handle_tasks"),
    "queues.py": ("get", "_feed"),
    "synchronize.py": ("__enter__", "wait"),
    "connection.py": ("_recv", "_exhaustive_wait", "_get_more_data", "_recv_bytes"),
    "popen_fork.py": ("poll",),
    "socket.py": ("accept",),
}
_WRAPPER = re.compile(r"\.<locals>\.(_?wrapper\w*|_?wrapped\w*|decorate_\w+|inner|_fn|_use_grad|new_func|forward)$")


@functools.lru_cache(maxsize=4096)
def package_of(file: str) -> str | None:
    """Gives the installed package that a file is in, "python" for the standard library, or None for the user's code.

    Code that a library made as it ran, such as a dataclass's `__init__`, is `GENERATED`.
    """
    if installed := _INSTALLED.findall(file):
        return str(installed[-1])
    if file.startswith(("<frozen ", sysconfig.get_paths()["stdlib"] + os.sep)):
        return "python"
    is_typed_in = _TYPED_IN.match(file) or (file == "<string>" and sys.argv[:1] == ["-c"])
    if not is_typed_in and (file.startswith("<") or "torchinductor_" in file):
        return GENERATED
    return _package_on_the_path(file)


def _package_on_the_path(file: str) -> str | None:
    """Finds a package that was installed into some other folder, as by `pip install --target`."""
    for folder in sys.path:
        if isinstance(folder, str) and folder and file.startswith(prefix := os.path.join(folder, "")):
            top = file.removeprefix(prefix).partition(os.sep)[0]
            if top in _installed_in(folder):
                return top.removesuffix(".py")
    return None


@functools.lru_cache(maxsize=64)
def _installed_in(folder: str) -> set[str]:
    """Gives the top-level names that the installers' records in a folder list."""
    names = set()
    with contextlib.suppress(OSError):
        for record in Path(folder).glob("*.dist-info/RECORD"):
            lines = record.read_text("utf-8", "replace").splitlines()
            names |= {line.partition(",")[0].partition("/")[0] for line in lines}
    return names


def is_in_a_cell(file: str) -> bool:
    return bool(_CELL.search(file))


@functools.lru_cache(maxsize=4096)
def is_waiting(name: str, file: str) -> bool:
    """Says whether a thread whose innermost function is this one waits for other threads or processes."""
    return package_of(file) == "python" and is_pythons_wait(name, file)


def is_pythons_wait(name: str, file: str) -> bool:
    """Says whether a function of the standard library is a wait. Its file may be another machine's."""
    return name.rpartition(".")[2] in _WAITS.get(PureWindowsPath(file).name, ())  # which splits at either slash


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
