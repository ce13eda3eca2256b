"""Groups things that take turns, such as a GAN's two optimizers or a model and its loss, into one round each."""

from collections.abc import Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Cycles(Generic[Item]):
    """A round is over when one of its members comes again."""

    def __init__(self) -> None:
        self.open: dict[Hashable, Item] = {}

    def add(self, member: Hashable, item: Item) -> list[list[Item]]:
        """Gives the rounds that this ends."""
        if member not in self.open:
            self.open[member] = item
            return []
        place, items = list(self.open).index(member), list(self.open.values())
        self.open = {member: item}
        # What came before the member was the end of another loop.
        return [items[:place], items[place:]] if place else [items]

    def close(self) -> list[list[Item]]:
        items, self.open = list(self.open.values()), {}
        return [items] if items else []
