from typing import NamedTuple

from . import _C


class BackendStatus(NamedTuple):
    name: str
    available: bool
    detail: str  # what it runs on, or why it cannot run


def backends() -> list[BackendStatus]:
    """Which back ends work on this machine, the fastest first."""
    return [BackendStatus(*row) for row in _C.backends()]
