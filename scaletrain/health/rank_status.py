"""The status that the ranks' watchdogs share. It needs no collective, and never waits long, even over a cut link."""

import json
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_TIMEOUT_SECONDS = 5.0


class Unreachable(Exception):
    """The store, which lives on rank 0's host, doesn't answer."""


class RankStatus:
    """Counters and JSON values in torch's key-value store.

    A thread of its own makes the calls, so that one which hangs raises Unreachable after a few seconds.
    """

    def __init__(self, store: Any) -> None:
        self._store = store
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._broken = False
        self._thread = threading.Thread(target=self._serve, name="scaletrain-rank-status", daemon=True)
        self._thread.start()

    def add(self, key: str, amount: int = 1) -> int:
        """Add to a counter, and return its new value. An `amount` of 0 only reads it."""
        return self._call(lambda: self._store.add(key, amount))

    def post(self, key: str, value: Any) -> None:
        self._call(lambda: self._store.set(key, json.dumps(value)))

    def read(self, key: str) -> Any:
        """What a rank has posted under `key`, or None."""

        def get() -> Any:
            if not self._store.check([key]):
                return None
            return json.loads(self._store.get(key))

        return self._call(get)

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join(1.0)  # over a cut link, it may be stuck

    def _call(self, action: Callable[[], Any]) -> Any:
        if self._broken:  # each further try would print torch's own long warning
            raise Unreachable
        result: Future[Any] = Future()
        self._calls.put((action, result))
        try:
            return result.result(_TIMEOUT_SECONDS)
        except Exception as error:
            raise Unreachable from error

    def _serve(self) -> None:
        for action, result in iter(self._calls.get, None):
            try:
                result.set_result(action())
            except Exception as error:
                self._broken = True
                result.set_exception(error)
