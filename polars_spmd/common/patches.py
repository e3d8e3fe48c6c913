"""Replaces another package's attribute temporarily, in a way that is safe across threads."""

import threading
from typing import Any

_lock = threading.RLock()  # A finaliser may leave a patch while its thread holds this.
_in_place: set["Patch"] = set()


class Patch:
    """Replaces `owner.name`, for the whole process, while any thread is inside its `with` block.

    Patches of one attribute may be left in any order, so read `original` anew for each call.
    """

    def __init__(self, owner: object, name: str, replacement: object) -> None:
        self.original: Any = getattr(owner, name)
        self._owner, self._name, self._replacement = owner, name, replacement
        self._users = 0

    def __enter__(self) -> None:
        with _lock:
            self._users += 1
            _in_place.add(self)
            if self._users == 1 and getattr(self._owner, self._name) is not self._replacement:
                self.original = getattr(self._owner, self._name)
                setattr(self._owner, self._name, self._replacement)

    def __exit__(self, *_error: object) -> None:
        with _lock:
            self._users -= 1
            if self._users == 0:
                _in_place.discard(self)
                if later := next(filter(self._is_covered_by, _in_place.copy()), None):
                    later.original = self.original
                else:
                    setattr(self._owner, self._name, self.original)

    def _is_covered_by(self, other: "Patch") -> bool:
        is_same_attribute = other._owner is self._owner and other._name == self._name
        return is_same_attribute and other.original is self._replacement
