"""How library code says what it is doing. The CLI shows it; by default nobody listens."""

from collections.abc import Callable

Progress = Callable[[str], None]


def silent(step: str) -> None:
    pass
