"""A rank's share of each update's figures, which stays on the device until a row or a save needs it."""

from collections.abc import Callable
from typing import Generic, TypeVar

Unread = TypeVar("Unread")
Share = TypeVar("Share")

_MOST_UNREAD = 1000  # updates whose metrics are kept on the device


class Shares(Generic[Unread, Share]):
    """`read` brings the figures of many updates to the host at once, so that no step waits for its own."""

    def __init__(self, read: Callable[[list[Unread]], list[Share]]) -> None:
        self._read = read
        self._on_host: list[Share] = []
        self._unread: list[Unread] = []

    def append(self, figures: Unread) -> None:
        self._unread.append(figures)
        if len(self._unread) >= _MOST_UNREAD:
            self._bring_to_host()

    def take(self) -> list[Share]:
        """Those of the updates since the last call, in order."""
        self._bring_to_host()
        shares = self._on_host
        self._on_host = []
        return shares

    def _bring_to_host(self) -> None:
        self._on_host += self._read(self._unread)
        self._unread = []
