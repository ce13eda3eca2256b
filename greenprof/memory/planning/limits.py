"""Reads a plan's limit, which may name a card, and knows what of a card torch cannot use."""

import math
import numbers
import re
from typing import NamedTuple

from greenprof.errors import ArgumentError
from greenprof.results.units import factor_of

_MIB, _GIB = 1 << 20, 1 << 30
_AMOUNT = re.compile(r"\s*(\d[\d_]*\.?\d*|\.\d+)\s*([A-Za-z]*)\s*")
_SMALLEST_CARD = 2 * 10**9
_HEADROOM = 0.03  # of a whole card
# The total in GiB that CUDA reports, which is less than the box says. Where drivers differ, it is the smaller.
CARDS = {
    "T4": 14.56,
    "P100": 15.89,
    "V100": 15.77,
    "V100 32GB": 31.73,
    "L4": 21.95,
    "A10": 21.98,
    "A10G": 21.98,
    "A100": 39.38,
    "A100 40GB": 39.38,
    "A100 80GB": 79.14,
    "A40": 44.34,
    "L40S": 44.31,
    "RTX A6000": 47.40,
    "H100": 79.10,
    "H200": 139.7,
    "RTX 3060": 11.63,
    "RTX 3080": 9.65,
    "RTX 3090": 23.56,
    "RTX 4070": 11.59,
    "RTX 4080": 15.57,
    "RTX 4090": 23.52,
    "RTX 5090": 31.35,
}
_BEFORE_AMPERE = ("T4", "P100", "V100", "V100 32GB")


class Limit(NamedTuple):
    """The memory that a job may use, and the card that it is that of, if one was named."""

    bytes: int
    card: str | None = None
    is_free_memory: bool = False  # and not all that the device has

    @property
    def is_before_ampere(self) -> bool:
        """Says whether the card lacks flash attention, and fast kernels for bf16."""
        return self.card in _BEFORE_AMPERE

    def context_bytes(self) -> int:
        """Allows for the CUDA context and its loaded kernels, which grow with a card's number of cores."""
        if self.is_free_memory or self.bytes < _SMALLEST_CARD:
            return 0
        return (200 if self.bytes < 20 * _GIB else 500 if self.bytes < 60 * _GIB else 700) * _MIB

    def usable_bytes(self, device: str) -> int:
        """Gives what a job may need. On a card that leaves headroom, since libraries differ in their temporaries."""
        return int(self.bytes * (1 - _HEADROOM)) if device != "cpu" and self.context_bytes() else self.bytes

    def admits(self, needed_bytes: int, device: str) -> bool:
        return needed_bytes <= self.usable_bytes(device)


def parsed(limit: object) -> Limit | None:
    if limit is None:
        return None
    if isinstance(limit, str) and (card := next((card for card in CARDS if _key(card) == _key(limit)), None)):
        return Limit(int(CARDS[card] * _GIB), card)
    size: float | None = None
    if isinstance(limit, str) and (match := _AMOUNT.fullmatch(limit)) and (factor := factor_of(match[2] or "B", "B")):
        size = float(match[1]) * factor
    elif isinstance(limit, numbers.Real) and not isinstance(limit, bool):
        size = float(limit)
    if size is None or not 1 <= size < math.inf:
        raise ArgumentError(
            f'limit must be a number of bytes, text such as "24 GB", or one of these cards: {", ".join(CARDS)}. '
            f"It is {limit!r:.60}."
        )
    return Limit(int(size))


def _key(name: str) -> str:
    """Reduces a card's name, so that what `nvidia-smi` prints, such as "NVIDIA A100-SXM4-80GB", matches too."""
    return re.sub(r"NVIDIA|TESLA|GEFORCE|SXM\d?|PCIE|HBM\d|[\s_-]", "", name.upper()).replace("H10080GB", "H100")
