"""The eviction rate limit, shared fairly between namespaces."""

from collections import deque

WINDOW = 60.0
# A namespace that has not asked again for this long has given up its place.
PATIENCE = 5.0


class Turns:
    """At most `limit` grants in any minute. Those refused queue up, and a grant sends one to the back."""

    def __init__(self) -> None:
        self._granted: deque[float] = deque()
        self._waiting: dict[str, float] = {}

    def take(self, namespace: str, limit: int, now: float) -> bool:
        while self._granted and self._granted[0] <= now - WINDOW:
            self._granted.popleft()
        self._waiting = {name: asked for name, asked in self._waiting.items() if asked > now - PATIENCE}
        self._waiting[namespace] = now
        if list(self._waiting).index(namespace) >= limit - len(self._granted):
            return False
        del self._waiting[namespace]
        self._granted.append(now)
        return True
