"""A baseline: `python -m benchmarks.canned FOLDER PORT` is a webhook that decides nothing.

It answers with the patch in FOLDER/patch.json, on the operator's event loop and HTTP server.
What it adds to creating a pod is therefore the least that any way of choosing that patch could add.
"""

import base64
import ssl
import sys
from pathlib import Path

import msgspec
import uvloop
from aiohttp import web


class Request(msgspec.Struct):
    uid: str


class Review(msgspec.Struct):
    request: Request


def main(folder, port):
    patch = base64.b64encode(Path(folder, "patch.json").read_bytes()).decode()
    header = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}

    async def answer(http):
        uid = msgspec.json.decode(await http.read(), type=Review).request.uid
        response = {"uid": uid, "allowed": True, "patchType": "JSONPatch", "patch": patch}
        return web.Response(
            body=msgspec.json.encode({**header, "response": response}), content_type="application/json"
        )

    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(Path(folder, "tls.crt"), Path(folder, "tls.key"))
    app = web.Application()
    app.router.add_post("/", answer)
    loop = uvloop.new_event_loop()
    web.run_app(app, host="127.0.0.1", port=int(port), ssl_context=tls, access_log=None, loop=loop)


if __name__ == "__main__":
    main(*sys.argv[1:])
