"""Prepares a result for a notebook or a page, by taking out absolute paths and the names of hosts and the user."""

import copy
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from greenprof._util import privacy
from greenprof.results.result import Result

Value = TypeVar("Value")

# By the name of a field, or a key of `system`. Any other text is masked, so a new field needs no entry.
_HOSTS = ("host", "machine")
_VERBATIM = ("layer", "type", "op", "function", "package", "cpu", "hardware")
_WITHOUT_TEXT = ("spans", "samples", "call_paths")  # long tables, which are not worth searching
_LEFT_OUT = ("host_key", "values")  # the second holds the user's own objects, of which a sweep also has labels
_UNSEARCHED = {*_WITHOUT_TEXT, *_LEFT_OUT}
_NUMBERS = {int, float, bool, type(None)}
_FLAT = {*_NUMBERS, str}

_published: weakref.WeakSet[Result] = weakref.WeakSet()


def published(value: Value) -> Value:
    """Gives a masked copy of a result, or of a list of results or records. All that is shown is made from one."""
    if isinstance(value, Result) and value in _published:
        return value
    hosts: dict[str, str | None] = {}
    layers = set()
    for fields in _fields_in(value):
        for host in map(fields.get, _HOSTS):
            if isinstance(host, str):
                hosts[host] = hosts.get(host) or _text_or_none(fields.get("host_key"))
        layers.add(_text_or_none(fields.get("layer")) or "")
    copied: Value = _Masking(privacy.Mask(hosts, layers)).masked(value)
    if isinstance(copied, Result):
        _published.add(copied)
    return copied


def on_named_hosts(results: Sequence[Value]) -> list[Value]:
    """Copies results, and gives one from a notebook its host's name back if another from that machine has it."""
    systems = [getattr(result, "system", {}) for result in results]
    keys = {str(one["host"]): one.get("host_key") for one in systems if one.get("host")}
    named = {host: key for host, key in keys.items() if not privacy.is_machine_id(host)}
    facts = {privacy.machine_id(host, key): {"host": host, "host_key": key} for host, key in named.items()}
    copies = [copy.copy(result) for result in results]
    for result, system in zip(copies, systems, strict=True):
        if system.get("host") in facts:
            vars(result)["system"] = system | facts[system["host"]]
    return copies


def _text_or_none(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _fields_in(value: object) -> Iterator[Mapping[Any, object]]:
    """Gives the fields of each record and mapping inside a value."""
    pending = [value]
    while pending:
        fields = vars(one) if _is_record(one := pending.pop()) else one
        if isinstance(fields, Mapping):
            yield fields
            pending += [item for name, item in fields.items() if type(item) not in _FLAT and name not in _UNSEARCHED]
        elif isinstance(fields, Sequence) and not isinstance(fields, str):
            pending += [item for item in fields if type(item) not in _FLAT]


def _is_record(value: object) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


class _Masking:
    """Copies nested records, with the private names in their texts masked."""

    def __init__(self, mask: privacy.Mask) -> None:
        self._mask = mask
        self._text = functools.cache(mask.text)  # a table repeats itself

    def masked(self, value: Any, name: object = None) -> Any:
        """Gives a masked copy of a value. `name` is the field or key that holds it."""
        if isinstance(value, str):
            if name in _HOSTS:
                return self._mask.host(value)
            return value if name in _VERBATIM else self._mask.file(value) if name == "file" else self._text(value)
        if _is_record(value):
            return self._record(value)
        if isinstance(value, Mapping):
            return {self.masked(key): self.masked(item, key) for key, item in value.items() if key != "host_key"}
        if isinstance(value, Sequence):
            items = [item if type(item) in _NUMBERS else self.masked(item) for item in value]
            return tuple(items) if isinstance(value, tuple) else items
        return value

    def _record(self, record: object) -> object:
        copied = object.__new__(type(record))
        vars(copied).update(vars(record))
        for name, item in vars(record).items():
            if type(item) not in _NUMBERS and name not in _WITHOUT_TEXT:
                vars(copied)[name] = None if name in _LEFT_OUT else self.masked(item, name)
        return copied
