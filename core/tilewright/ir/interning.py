"""Tables that keep one object per structure, so that `is` compares structures."""

import os
import threading
import weakref
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class InternTable(Generic[T]):
    """Maps keys to objects for as long as something else holds the object."""

    def __init__(self) -> None:
        self._objects: weakref.WeakValueDictionary[Hashable, T] = weakref.WeakValueDictionary()
        self.get = self._objects.get
        self._new_lock()
        os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    def add(self, key: Hashable, candidate: T) -> T:
        """Return the object for `key`: `candidate`, unless another thread got there first."""
        with self._lock:
            return self._objects.setdefault(key, candidate)
