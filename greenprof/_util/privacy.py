"""Takes the names of hosts and of the user, and absolute paths, out of text that may be published."""

import contextlib
import functools
import getpass
import hmac
import os
import platform
import re
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_SECRETS = ("/etc/machine-id", "/var/lib/dbus/machine-id", "/proc/sys/kernel/random/boot_id")
_MACHINE_ID = re.compile(r"machine-[0-9a-f]{8}")

_SLASH = r"[\\/]+"  # an error message doubles the backslashes of a Windows path
_NAME = r"""[^\s\\/'"`<>|:;,()\[\]{}*?]+"""
_MORE_WORDS = r"(?: [A-Z(][\w()]*)*"  # of a folder, as in My Drive or Program Files (x86)
_START = r"(?<![\w.~/\\)\]}>*…-])"
_ROOT = rf"(?:{_START}(?:/|[A-Za-z]:{_SLASH}|\\\\+(?=[\w.-]{{2,}}\\))|(?<=://)/+)"
_QUOTED = rf"""(?<=['"]){_ROOT}\w[^'"\n\\/]*(?:{_SLASH}[^'"\n\\/]*)+(?=['"])"""
# These are the same on every machine, and a sensor's fix must name them.
_SYSTEMS_OWN = re.compile(r"/(sys|proc|dev(?!/shm)|etc/udev|bin/chmod|host/class|host/devices)\b")
_LIBRARIES = re.compile(r".*/((site|dist)-packages|lib/python3[\w.]*|[Pp]ython3?\d*/Lib)/")
_CELL = re.compile(r"/ipykernel_\d+/(\d+)\.py$")
# Where even an ordinary word is a name: in a merged run's label, a login, and a comparison of two hosts.
_PLACE_OF_A_NAME = re.compile(r"^\0: |\0@|@\0|host: \0| against \0[;)]")
_HOME = re.compile(r"(\w:)?/(home|Users)/[^/]+(?=/|$)")


@functools.cache
def host_key() -> str:
    """Gives the secret that this machine mixes into a host's id, so that nobody can find the name by guessing."""
    for place in _SECRETS:
        with contextlib.suppress(OSError):
            if len(secret := Path(place).read_bytes().strip()) >= 32:  # a container's may be empty
                break
    else:
        secret = str(uuid.getnode()).encode()
    return hmac.new(secret, b"greenprof", "sha256").hexdigest()[:32]


def machine_id(host: str, key: str | None = None) -> str:
    """Gives the id that replaces a host's name in public. `key` is that machine's `host_key`, if it is known."""
    if is_machine_id(host):
        return host
    secret, name = (text.encode("utf-8", "replace") for text in (key or host_key(), host))
    return f"machine-{hmac.new(secret, name, 'sha256').hexdigest()[:8]}"


def is_machine_id(host: str) -> bool:
    return bool(_MACHINE_ID.fullmatch(host))


def masked(text: str) -> str:
    """Masks one message. A result is masked as a whole instead, since it knows the names of other hosts."""
    return Mask().text(text)


class Mask:
    """Replaces names of hosts and of the user, and shortens absolute paths.

    Paths that differ stay different, so use one mask for all the texts that belong together. `hosts` has the key of
    each host, where it is known, and `layers` are names that only look like paths.
    """

    def __init__(self, hosts: Mapping[str, str | None] | None = None, layers: Iterable[str] = ()) -> None:
        self._keys = {platform.node(): None, **(hosts or {})}
        self._layers = set(layers)
        self._home, self._folder = _with_slashes(os.path.expanduser("~")), ""
        with contextlib.suppress(OSError):  # the working folder may have been deleted
            self._folder = _with_slashes(os.getcwd())
        if _is_under(self._home, self._folder) and self._home != self._folder:
            self._folder = ""  # a path from there would spell the home folder out

        self._replacements = dict.fromkeys(_user_names(self._home), "<user>")
        for host in self._keys:
            name = host.partition(" (")[0]  # a trial on a cluster has its address after the name
            short = name if name[:1].isdigit() else name.partition(".")[0]
            self._replacements |= dict.fromkeys([name, name.lower(), short], self.host(host))
        longest_first = sorted(filter(None, self._replacements), key=len, reverse=True)
        self._names = re.compile(_as_word("|".join(map(re.escape, longest_first)) or "(?!)"))

        # Only a folder that we know can be told from prose if it has spaces.
        known = [_SLASH.join(map(re.escape, folder.split("/"))) for folder in (self._folder, self._home) if folder]
        start = "|".join([*(rf"{_START}{folder}(?![^\s\\/])" for folder in known), _ROOT + _NAME])
        rest = rf"(?:{_MORE_WORDS}{_SLASH}{_NAME})*(?<!\.)"
        self._paths = re.compile(rf"{_QUOTED}|(?:{start}){rest}")
        self._shortened: dict[str, str] = {}  # by the whole path
        self._taken: set[str] = set()

    def host(self, name: str) -> str:
        return name and machine_id(name, self._keys.get(name))

    def text(self, text: str) -> str:
        if "/" in text or "\\" in text:
            text = self._paths.sub(lambda match: self._path(match[0]), text)
        return self._names.sub(self._replacement, text)

    def file(self, name: str) -> str:
        """Masks a text that is all one path, whatever spaces it has."""
        return self.text(self._path(name) if re.match(_ROOT, name) else name)

    def _replacement(self, match: re.Match[str]) -> str:
        start, end = match.span()
        name, before, after = match[0], match.string[max(0, start - 9) : start], match.string[end : end + 2]
        is_a_name = _PLACE_OF_A_NAME.search(f"{before}\0{after}") or not _is_ordinary(name)
        return self._replacements[name] if is_a_name else name

    def _path(self, written: str) -> str:
        path = _with_slashes(written)
        if written in self._layers or _SYSTEMS_OWN.match(path):
            return written
        if cell := _CELL.search(path):
            return f"<ipython-input-{cell[1]}>"  # IPython's own name for a cell that has no file
        if library := _LIBRARIES.match(path):
            return path[library.end() :]
        if _is_under(path, package := _with_slashes(str(_PACKAGE))):
            return f"greenprof{path.removeprefix(package)}"
        if self._folder and _is_under(path, self._folder):
            return path[len(self._folder) + 1 :] or "."
        if path.count("/") == 1 and "." not in path and not os.path.lexists(path):
            return written  # such as a division, or a route
        if path not in self._shortened:
            self._shortened[path] = self._last_names(path)
            self._taken.add(self._shortened[path])
        return self._shortened[path]

    def _last_names(self, path: str) -> str:
        """Shortens a path to its file's name, with its folder or a number if another path ends alike."""
        home = self._home if _is_under(path, self._home) else found[0] if (found := _HOME.match(path)) else ""
        names = [self._replacements.get(name, name) for name in path.removeprefix(home).split("/")[1:]]
        if not names:
            return "~"
        choices = [f".../{names[-1]}", f".../{'/'.join(names[-2:])}", f"...{len(self._taken) + 1}/{names[-1]}"]
        return next(choice for choice in choices if choice not in self._taken)


def _with_slashes(path: str) -> str:
    return re.sub(_SLASH, "/", path).rstrip("/")


def _is_under(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def _user_names(home: str) -> list[str]:
    names = [home.rpartition("/")[2]]
    with contextlib.suppress(KeyError, OSError, ImportError):  # a container's user may have none
        names.append(getpass.getuser())
    return names


def _as_word(pattern: str) -> str:
    return rf"(?<![^\W_])(?:{pattern})(?![^\W_])"


@functools.cache
def _is_ordinary(name: str) -> bool:
    """Says whether greenprof itself uses the word, as with a user called max or a host called gpu0.

    Hiding such a word would garble our own labels and sentences, and the gaps in them would give the name away.
    """
    word = re.compile(_as_word(re.escape(name)))
    sources = (file.read_text("utf-8") for file in _PACKAGE.rglob("*.py"))
    return any(name in source and word.search(source) for source in sources)
