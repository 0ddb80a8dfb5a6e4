"""Replacing an attribute for a while, where a library offers no hook."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of a module, class or instance inside a `with` block.

    Afterwards the owner gets its own value back. If it had none, or only an inherited one, the attribute is deleted.
    """
    had_own_value = name in vars(owner)
    original = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if had_own_value:
            setattr(owner, name, original)
        else:
            delattr(owner, name)
