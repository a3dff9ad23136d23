"""An API server on loopback that answers from a script, for protocol errors that a real one rarely gives."""

import asyncio
import collections
import contextlib
import json
import threading

from aiohttp import web

CORE = [("pods", "Pod", True), ("namespaces", "Namespace", False)]


def item(name, version, namespace="ml"):
    return {"metadata": {"uid": name, "name": name, "namespace": namespace, "resourceVersion": str(version)}}


def listing(version, *items, more=""):
    body = {"metadata": {"resourceVersion": str(version), "continue": more}, "items": items}

    async def answer(request):
        return web.json_response(body)

    return answer


def status(code, headers=None, **fields):
    async def answer(request):
        body = {"kind": "Status", "code": code, "message": f"refused with {code}", **fields}
        return web.json_response(body, status=code, headers=headers)

    return answer


def stream(*events, then="stay", tail=b""):
    """A watch that sends (type, object) pairs and `tail`, and will then "stay" open, "end" or be "cut"."""

    async def answer(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for kind, body in events:
            await response.write(
                json.dumps({"type": kind, "object": body}, separators=(",", ":")).encode() + b"\n"
            )
        await response.write(tail)
        if then == "cut":
            request.transport.close()
        if then == "stay":
            await asyncio.Event().wait()
        return response

    return answer


class FakeApi:
    """`script[path]` holds the answers to the next requests. Later lists are empty, and watches silent."""

    def __init__(self, prefix):
        self.prefix = prefix
        self.script = collections.defaultdict(list)
        self.requests = collections.defaultdict(list)
        self.kubeconfig = None

    async def answer(self, request):
        path = request.path.removeprefix(self.prefix)
        resources = [
            {
                "name": plural,
                "singularName": "",
                "kind": kind,
                "namespaced": namespaced,
                "verbs": ["list", "watch"],
            }
            for plural, kind, namespaced in CORE
        ]
        discovery = {
            "/api": {"versions": ["v1"]},
            "/apis": {"groups": []},
            "/api/v1": {"resources": resources},
        }
        if path in discovery:
            return web.json_response(discovery[path])
        self.requests[path].append({"type": request.content_type, **request.query})
        usual = stream() if "watch" in request.query else listing(1)
        return await (self.script[path].pop(0) if self.script[path] else usual)(request)


@contextlib.contextmanager
def fake_api(folder, prefix=""):
    """It has a thread of its own, because kopf cancels the other tasks of its event loop."""
    api, loop = FakeApi(prefix), asyncio.new_event_loop()
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", api.answer)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    config = {
        "current-context": "fake",
        "contexts": [{"name": "fake", "context": {"cluster": "fake", "user": "fake"}}],
        "clusters": [
            {"name": "fake", "cluster": {"server": f"http://127.0.0.1:{runner.addresses[0][1]}{prefix}"}}
        ],
        "users": [{"name": "fake", "user": {"token": "fake"}}],
    }
    api.kubeconfig = str(folder / "kubeconfig")
    (folder / "kubeconfig").write_text(json.dumps(config))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield api
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
