"""Every cache has a limit, so that `benchmarks/caches.py` can fill it and show the most that it takes."""

import ast
from pathlib import Path

SOURCE = Path(__file__).parents[3] / "operator/sidestep"
# The Detours in force. A limit would drop some of them, and there are never more than in the Store.
WITHOUT_LIMIT = ["steering/core/cache.py"]


def is_unlimited(node):
    if isinstance(node, ast.FunctionDef):
        memoized = {"cache", "functools.cache"} & set(map(ast.unparse, node.decorator_list))
        return bool(memoized and ast.unparse(node.args))
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("LRUCache", "TTLCache", "lru_cache")):
        limits = [*node.args[:1], *(keyword.value for keyword in node.keywords if keyword.arg == "maxsize")]
        return any(ast.unparse(limit) in ("None", "math.inf") for limit in limits)
    return False


def test_every_cache_has_a_limit():
    unlimited = [
        path.relative_to(SOURCE).as_posix()
        for path in sorted(SOURCE.rglob("*.py"))
        if "cache" in (text := path.read_text())
        for node in ast.walk(ast.parse(text))
        if is_unlimited(node)
    ]
    assert unlimited == WITHOUT_LIMIT
