"""YAML as nodes that know their lines. Nothing in a file is ever constructed or run."""

import re
from collections import Counter
from collections.abc import Collection
from decimal import Decimal, InvalidOperation

import yaml
from yaml.constructor import SafeConstructor

from greenprof.errors import FileError, suggestion

MOST_BYTES = 1 << 20
MOST_VALUES = 100_000
_TAG_PREFIX = "tag:yaml.org,2002:"
_TAGS = ("map", "seq", "str", "int", "float", "bool", "null", "merge", "timestamp", "value", "python/tuple")


class Document:
    def __init__(self, text: str, source: str) -> None:
        self._source = source
        self._uses: Counter[int] = Counter()
        self._sizes: dict[int, float] = {}
        if len(text) > MOST_BYTES:
            raise FileError(f"{source} is over 1 MiB, the limit for a suite file.")
        text = _tidied(text)
        try:
            roots = [root for root in yaml.compose_all(text, yaml.SafeLoader) if not _is_empty(root)]
            size = sum(map(self._size, roots))
        except yaml.YAMLError as error:
            raise self._syntax_error(error, text) from error
        except RecursionError:
            raise FileError(f"{source} is nested too deeply to be a suite.") from None
        if size > MOST_VALUES:
            raise FileError(
                f"{source} holds more than {MOST_VALUES:,} values once its YAML aliases are expanded, which is the "
                "limit for a suite file."
            )
        if not roots:
            raise FileError(f"{source} is empty.")
        if len(roots) > 1:
            hint = "Remove the `---` line above it, or split the file in two."
            raise self.error(roots[1], "a second YAML document starts here, but a suite file can hold only one", hint)
        self.root: yaml.Node = roots[0]

    def _size(self, node: yaml.Node) -> float:
        self._uses[id(node)] += 1
        if id(node) not in self._sizes:
            if node.tag.removeprefix(_TAG_PREFIX) not in _TAGS:
                raise self.error(node, f"the YAML tag {node.tag!r:.70} is not allowed in a suite file")
            self._sizes[id(node)] = float("inf")  # for an alias of something that holds it
            self._sizes[id(node)] = 1 + sum(map(self._size, _children(node)))
        return self._sizes[id(node)]

    def _syntax_error(self, error: yaml.YAMLError, text: str) -> FileError:
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else text.count("\n", 0, getattr(error, "position", 0)) + 1
        problem = getattr(error, "problem", None)
        hint = " Use spaces, not tabs." if problem and "\\t" in problem else ""
        problem = problem or "it contains a control character or another unprintable character"
        return FileError(f"{self._source}, line {line}: this is not valid YAML ({problem}).{hint}")

    def error(self, node: yaml.Node, problem: str, hint: str = "") -> FileError:
        return FileError(f"{self._source}, line {node.start_mark.line + 1}: {problem}. {hint}".strip())

    def mapping(self, node: yaml.Node, keys: Collection[str], what: str) -> dict[str, yaml.Node]:
        """Empty values are left out. So is an unknown top-level key that only holds an anchor for others to use."""
        if not isinstance(node, yaml.MappingNode):
            raise self.error(node, f"{what} must be a mapping, written as `key: value` pairs")
        own: dict[str, yaml.Node] = {}
        sources = []
        for key, value in node.value:
            name = self.text(key, "a key")
            if name == "<<":
                for source in self._merge_sources(value):
                    sources.append(self.mapping(source, keys, what))
            elif name in own:
                raise self.error(key, f"{name} is given twice")
            elif name in keys:
                own[name] = value
            elif not self._is_for_reuse(node, name, value):
                raise self.error(key, f"{name!r:.60} is not a valid key for {what}", suggestion(name, keys))
        return {name: value for name, value in _merged(own, sources).items() if not _is_empty(value)}

    def _merge_sources(self, value: yaml.Node) -> list[yaml.Node]:
        sources = value.value if isinstance(value, yaml.SequenceNode) else [value]
        for source in sources:
            if not isinstance(source, yaml.MappingNode):
                problem = "the merge key `<<` takes a mapping or a list of mappings, as in `<<: *defaults`"
                raise self.error(source, problem)
        return sources

    def _is_for_reuse(self, parent: yaml.Node, name: str, value: yaml.Node) -> bool:
        has_alias = self._uses[id(value)] > 1
        return parent is self.root and (has_alias or name.startswith("x-"))

    def items(self, node: yaml.Node) -> list[yaml.Node]:
        if isinstance(node, yaml.SequenceNode):
            return [item for item in node.value if not _is_empty(item)]
        return [node]

    def text(self, node: yaml.Node, what: str) -> str:
        """As it was typed: YAML would turn the names `no` and `1.10` into other things."""
        if not isinstance(node, yaml.ScalarNode):
            raise self.error(node, f"{what} must be a single value, not a list or a mapping")
        return str(node.value).strip()

    def choices(self, node: yaml.Node, known: Collection[str], what: str) -> tuple[str, ...]:
        found = []
        for item in self.items(node):
            for word in filter(None, map(str.strip, self.text(item, what).split(","))):
                if (name := word.strip("“”‘’").lower()) not in known:
                    raise self.error(item, f"there is no {what} {word!r:.60}", suggestion(name, known))
                found.append(name)
        if not found:
            raise self.error(node, f"at least one {what} is needed")
        return tuple(dict.fromkeys(found))

    def whole(self, node: yaml.Node, what: str, least: int | None = 1, text: str | None = None) -> int:
        text = self.text(node, what) if text is None else text
        number = _whole_number(text)
        if number is None or (least is not None and number < least):
            wanted = "a whole number" if least is None else f"a whole number from {least} up"
            raise self.error(node, f"{what} must be {wanted}, not {text!r:.40}")
        return number

    def shape(self, node: yaml.Node, what: str) -> tuple[int, ...]:
        """A list, or text such as 1x3x32x32."""
        words = []
        for item in self.items(node):
            text = self.text(item, what).strip("(), ")
            words += [(item, word) for word in re.split(r"[\s,x×]+", text)]
        if not 0 < len(words) <= 8:
            raise self.error(node, f"{what} must have one to eight sizes")
        return tuple(self.whole(item, f"each size in {what}", text=word) for item, word in words)


def _tidied(text: str) -> str:
    """Text pasted from a web page brings other spaces, and some editors indent with tabs."""
    text = re.sub("[\u00a0\u202f]", " ", text).replace("\u200b", "").rstrip("\x1a\0")
    if not re.search(r"^ +\S", text, re.MULTILINE):  # indented by tabs alone, it can be read only one way
        text = re.sub(r"^\t+", lambda tabs: "  " * len(tabs[0]), text, flags=re.MULTILINE)
    return text


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _merged(own: dict[str, yaml.Node], sources: list[dict[str, yaml.Node]]) -> dict[str, yaml.Node]:
    """A mapping's own entries and those that it merges, with PyYAML deciding which value each key gets.

    PyYAML works on new nodes, not the document's. It flattens in place, so an aliased mapping would afterwards seem to
    repeat its keys. It also lets a later source win if `<<` is written twice, or if two sources share a key node.
    """
    node = _mapping_node(own)
    merge_key = yaml.ScalarNode(f"{_TAG_PREFIX}merge", "<<")
    merge_value = yaml.SequenceNode(f"{_TAG_PREFIX}seq", [_mapping_node(source) for source in sources])
    node.value.append((merge_key, merge_value))
    SafeConstructor().flatten_mapping(node)
    return {key.value: value for key, value in node.value}  # the winning entry comes last


def _mapping_node(entries: dict[str, yaml.Node]) -> yaml.MappingNode:
    pairs = [(yaml.ScalarNode(f"{_TAG_PREFIX}str", name), value) for name, value in entries.items()]
    return yaml.MappingNode(f"{_TAG_PREFIX}map", pairs)


def _whole_number(text: str) -> int | None:
    """Accepts forms such as 2.0 and 1e3. The bound keeps a huge exponent from being worked out."""
    try:
        number = Decimal(text)
        is_whole = number.copy_abs() < 10**30 and number == number.to_integral_value()
    except InvalidOperation:
        return None
    return int(number) if is_whole else None


def _is_empty(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")
