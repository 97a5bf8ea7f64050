"""The floor of Podwright's stack: its listener and TLS, with an application that reads a body and returns a constant.

Usage: python -m bench.peers.empty_app {starlette,router} PORT CERT KEY
"""

import ssl
import sys

import uvloop
from starlette.applications import Starlette
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from webhook.server.listener import Listener
from webhook.server.request_limits import MAX_BODY_BYTES

_RESPONSE = b'{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":{"allowed":true,"patch":""}}'
_HEADERS = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(_RESPONSE))]


class ConstantEndpoint:
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        while (await receive()).get("more_body"):
            pass
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        await send({"type": "http.response.body", "body": _RESPONSE})


async def run_server(app_kind: str, port: str, certificate_file: str, key_file: str) -> None:
    routes = [Route("/", ConstantEndpoint(), methods=["POST"])]
    app = Router(routes) if app_kind == "router" else Starlette(routes=routes, max_body_size=MAX_BODY_BYTES)
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ssl_context.load_cert_chain(certificate_file, key_file)
    await Listener(app, "127.0.0.1", int(port), ssl_context).listen()


if __name__ == "__main__":
    uvloop.run(run_server(*sys.argv[1:]))
