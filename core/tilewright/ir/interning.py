"""Tables that keep one object per structure, so that `is` compares structures."""

import os
import threading
import weakref
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

_SWEEP_EVERY = 1 << 15


class InternTable(Generic[T]):
    """Maps keys to objects for as long as something else holds the object.

    This is the compiler's hottest code, and a `WeakValueDictionary` takes several times as long.
    """

    def __init__(self) -> None:
        self._references: dict[Hashable, weakref.ref[T]] = {}
        self.reference = self._references.get
        """Gives the weak reference for a key, or None. It saves the hottest callers a call of `get`."""
        self._sweep_at = _SWEEP_EVERY
        self._new_lock()
        os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    def get(self, key: Hashable) -> T | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def add(self, key: Hashable, candidate: T) -> T:
        """Return the object for `key`: `candidate`, unless another thread got there first.

        Adding a key is atomic. Only replacing or removing a dead reference needs the lock.
        """
        references = self._references
        reference = weakref.ref(candidate)
        if references.setdefault(key, reference) is reference:
            if len(references) > self._sweep_at:
                self._sweep()
            return candidate
        with self._lock:
            if (found := references.setdefault(key, reference)()) is not None:
                return found
            references[key] = reference
            return candidate

    def _sweep(self) -> None:
        """Forget the keys of objects that are gone."""
        with self._lock:
            for key in [key for key, reference in self._references.copy().items() if reference() is None]:
                del self._references[key]
            self._sweep_at = 2 * len(self._references) + _SWEEP_EVERY
