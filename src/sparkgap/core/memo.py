"""Skip work on a list of objects that is the same as at the last step. Comparing identities costs next to nothing."""

from collections.abc import Callable, Sequence
from operator import is_
from typing import Generic, TypeVar

T = TypeVar("T")


def are_same(objects: Sequence[object], others: Sequence[object]) -> bool:
    return objects is others or (len(objects) == len(others) and all(map(is_, objects, others)))


class Memo(Generic[T]):
    """The latest result. It keeps the objects alive, so that no others can take their identity."""

    def __init__(self) -> None:
        self._latest: tuple[list[object], object, T] | None = None

    def get(self, objects: Sequence[object], stamp: object, compute: Callable[[], T]) -> T:
        """`stamp` stands for all else on which the result depends, and is compared by equality."""
        if self._latest is None or self._latest[1] != stamp or not are_same(objects, self._latest[0]):
            self._latest = list(objects), stamp, compute()
        return self._latest[2]
