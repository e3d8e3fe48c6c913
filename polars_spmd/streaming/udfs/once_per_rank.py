"""`once_per_rank`, which builds a value such as a model once in each process."""

import functools
import gc
import inspect
import os
import threading
import uuid
import weakref
from collections.abc import Callable, Set
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# Those that were defined in this process, and those that a driver has sent.
_defined: "weakref.WeakValueDictionary[str, _OncePerRank[Any]]" = weakref.WeakValueDictionary()
_received: "dict[str, _OncePerRank[Any]]" = {}
_is_new = threading.Event()


def once_per_rank(factory: Callable[[], T]) -> Callable[[], T]:
    """Decorate a function without arguments that builds something for a UDF, such as a model.

    The function that this returns builds the value at its first call in each process, and keeps it
    across queries. It is thread-safe, and a call that raises keeps nothing. The value is freed once
    that function is, as when it is defined anew.
    """
    usage = "once_per_rank takes a function without arguments, as in once_per_rank(load)"
    if not callable(factory):
        raise TypeError(f"{usage}, not {type(factory).__name__}")
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise TypeError(f"{usage} ({error}); give them with functools.partial") from None
    except ValueError:  # Some built-in functions show no signature.
        pass
    builder = _OncePerRank(factory, uuid.uuid4().hex)
    _defined[builder.id] = builder
    _is_new.set()
    return builder


class _OncePerRank(Generic[T]):
    """Pickles without its value. All copies that arrive in one process are one object."""

    def __init__(self, factory: Callable[[], T] | None, builder_id: str) -> None:
        if factory is not None:
            self.__setstate__((factory,))
        self.id = builder_id
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._value: list[T] = []

    def __call__(self) -> T:
        if not self._value:
            with self._lock:
                if not self._value:
                    self._value.append(self._factory())
        return self._value[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (self.id,), (self._factory,)

    def __setstate__(self, state: tuple[Callable[[], T]]) -> None:
        (self._factory,) = state
        # Without `__wrapped__`, which would have its code checked for state like a UDF's.
        functools.update_wrapper(self, self._factory, updated=())
        del vars(self)["__wrapped__"]


def factory_of(value: object) -> Callable[[], Any] | None:
    """If `once_per_rank` has made the value."""
    return value._factory if isinstance(value, _OncePerRank) else None


def _arrived(builder_id: str) -> _OncePerRank[Any]:
    known = _defined.get(builder_id)
    return known or _received.setdefault(builder_id, _OncePerRank(None, builder_id))


def defined_ids() -> frozenset[str]:
    if _is_new.is_set() and len(_defined) > 1:
        gc.collect()  # It may have replaced one that only garbage refers to.
    _is_new.clear()
    return frozenset(_defined.copy())


def keep_only(ids: Set[str]) -> bool:
    """On a worker: free the values of functions that the driver no longer has, if there are any."""
    dropped = _received.copy().keys() - ids
    for each in dropped:
        _received.pop(each).reset()
    return bool(dropped)


def _after_fork() -> None:
    for builder in (*_defined.values(), *_received.values()):
        builder.reset()


os.register_at_fork(after_in_child=_after_fork)
