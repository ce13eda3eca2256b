"""YAML as nodes that know their lines. Nothing in a file is ever constructed or run."""

import re
from collections import Counter
from collections.abc import Collection
from decimal import Decimal, InvalidOperation
from typing import Any

import yaml

from greenprof.errors import FileError, suggestion

MOST_BYTES, MOST_VALUES = 1 << 20, 100_000
_TAGS = "map seq str int float bool null merge timestamp value python/tuple"


class Document:
    def __init__(self, text: str, source: str) -> None:
        self._source = source
        self._uses: Counter[int] = Counter()
        self._sizes: dict[int, float] = {}
        if len(text) > MOST_BYTES:
            raise FileError(f"{source} is over 1 MiB, the limit for a suite file.")
        try:  # text pasted from a web page brings other spaces
            text = re.sub("[\u00a0\u202f]", " ", text).replace("\u200b", "").rstrip("\x1a\0")
            if not re.search(r"^ +\S", text, re.MULTILINE):  # indented by tabs alone, it can be read only one way
                text = re.sub(r"^\t+", lambda tabs: "  " * len(tabs[0]), text, flags=re.MULTILINE)
            roots = [root for root in yaml.compose_all(text, yaml.SafeLoader) if not _is_empty(root)]
            size = sum(map(self._size, roots))
        except yaml.YAMLError as error:
            raise self._syntax_error(error, text) from error
        except RecursionError:
            raise FileError(f"{source} is nested too deeply to be a suite.") from None
        if size > MOST_VALUES:
            raise FileError(f"{source} expands to more than {MOST_VALUES:,} values, the limit for a suite file.")
        if len(roots) != 1:
            raise self.error(roots[1], "a suite is one YAML document") if roots else FileError(f"{source} is empty.")
        self.root = roots[0]

    def _size(self, node: Any) -> float:
        self._uses[id(node)] += 1
        if id(node) not in self._sizes:
            if node.tag.removeprefix("tag:yaml.org,2002:") not in _TAGS.split():
                raise self.error(node, f"the tag {node.tag!r:.70} is not allowed")
            self._sizes[id(node)] = float("inf")  # for an alias of something that holds it
            items = [] if isinstance(node, yaml.ScalarNode) else node.value
            parts = (part for item in items for part in (item if isinstance(item, tuple) else [item]))
            self._sizes[id(node)] = 1 + sum(map(self._size, parts))
        return self._sizes[id(node)]

    def _syntax_error(self, error: yaml.YAMLError, text: str) -> FileError:
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else text.count("\n", 0, getattr(error, "position", 0)) + 1
        problem = getattr(error, "problem", None) or "it holds a character that text cannot"
        hint = " Use spaces, not tabs." * ("\\t" in problem)
        return FileError(f"{self._source}, line {line}: this is not valid YAML ({problem}).{hint}")

    def error(self, node: Any, problem: str, hint: str = "") -> FileError:
        return FileError(f"{self._source}, line {node.start_mark.line + 1}: {problem}. {hint}".strip())

    def mapping(self, node: Any, keys: Collection[str], what: str) -> dict[str, Any]:
        """Empty values are left out. So is an unknown key that only holds an anchor for others to use."""
        if not isinstance(node, yaml.MappingNode):
            raise self.error(node, f"{what} must be keys with values")
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            name = self.text(key, "a key")
            if name == "<<":
                for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self.mapping(other, keys, what) | merged
            elif name in own:
                raise self.error(key, f"{name} is given twice")
            elif name in keys:
                own[name] = value
            elif node is not self.root or not (self._uses[id(value)] > 1 or name.startswith("x-")):
                raise self.error(key, f"{what} has no key {name!r:.60}", suggestion(name, keys))
        return {name: value for name, value in (merged | own).items() if not _is_empty(value)}

    def items(self, node: Any) -> list[Any]:
        return [item for item in node.value if not _is_empty(item)] if isinstance(node, yaml.SequenceNode) else [node]

    def text(self, node: Any, what: str) -> str:
        """As it was typed: YAML would turn the names `no` and `1.10` into other things."""
        if not isinstance(node, yaml.ScalarNode):
            raise self.error(node, f"{what} must be one value")
        return str(node.value).strip()

    def choices(self, node: Any, known: Collection[str], what: str) -> tuple[str, ...]:
        found = []
        for item in self.items(node):
            for word in filter(None, map(str.strip, self.text(item, what).split(","))):
                if (name := word.strip("“”‘’").lower()) not in known:
                    raise self.error(item, f"there is no {what} {word!r:.60}", suggestion(name, known))
                found.append(name)
        if not found:
            raise self.error(node, f"at least one {what} is needed")
        return tuple(dict.fromkeys(found))

    def whole(self, node: Any, what: str, least: int | None = 1, text: str | None = None) -> int:
        text = self.text(node, what) if text is None else text
        try:
            number = Decimal(text)
            if (
                number.copy_abs() < 10**30
                and number == number.to_integral_value()
                and (least is None or number >= least)
            ):
                return int(number)
        except InvalidOperation:
            pass
        raise self.error(
            node, f"{what} must be a whole number{f' from {least} up' * (least is not None)}, not {text!r:.40}"
        )

    def shape(self, node: Any, what: str) -> tuple[int, ...]:
        """A list, or text such as 1x3x32x32."""
        words = [(i, w) for i in self.items(node) for w in re.split(r"[\s,x×]+", self.text(i, what).strip("(), "))]
        if not 0 < len(words) <= 8:
            raise self.error(node, f"{what} must have one to eight sizes")
        return tuple(self.whole(item, f"each size in {what}", text=word) for item, word in words)


def _is_empty(node: Any) -> bool:
    return bool(node.tag.endswith(":null"))
