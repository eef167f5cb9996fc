"""A server's life: it takes its port, loads the model, listens, and drains when told to stop."""

import asyncio
import contextlib
import gc
import ipaddress
import signal
import socket
import sys

import uvicorn
from starlette.types import ASGIApp

from dsa_jax.common.warn import warn
from dsa_jax.config import EngineConfig
from dsa_jax.engine import followers
from dsa_jax.engine.builder import build_engine
from dsa_jax.engine.engine import Engine
from dsa_jax.engine.online import EngineThread
from dsa_jax.entrypoints.server.app import build_app
from dsa_jax.entrypoints.server.completions import ServerOptions
from dsa_jax.entrypoints.server.http import STALL_SECONDS
from dsa_jax.errors import RefusalError
from dsa_jax.sampling.grammar import trust_grammars
from dsa_jax.sampling_params import SamplingParams, StructuredOutputsParams
from dsa_jax.sharding import hosts

DRAIN_SECONDS = 30
# Longer than clients and load balancers keep an idle connection, so that none reuses a closed one.
_KEEP_ALIVE_SECONDS = 75


def run_server(config: EngineConfig, options: ServerOptions, host: str, port: int) -> None:
    """Serves until SIGTERM or Ctrl-C. With several processes, only process 0 listens."""
    # Before the model loads, so that a port in use is refused at once.
    listener = hosts.on_first(lambda: bind(host, port))
    with listener or contextlib.nullcontext():
        if listener and options.api_key is None and not _is_loopback(listener):
            warn(f"anyone who can reach {host} can use this server: set --api-key")
        engine = build_engine(config)
        warm_up(engine)
        if listener:
            serve(engine, options, listener)
            return
    # A job's processes are all signalled together, and process 0 needs these while it drains.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    trust_grammars()
    followers.follow(engine)


def bind(host: str, port: int) -> socket.socket:
    """A socket that refuses connections until the server is ready."""
    with contextlib.ExitStack() as stack:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(
                host, port, type=socket.SOCK_STREAM
            )[0]
            listener = stack.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except (OSError, UnicodeError) as error:
            raise RefusalError(f"cannot listen on {host!r}, port {port}: {error}") from None
        stack.pop_all()
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that has stopped reading.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALL_SECONDS)
    return listener


def warm_up(engine: Engine) -> None:
    """Does now what the first requests would otherwise wait for."""
    if engine.device.platform != "cpu":
        engine.compile_all()
    # These start the process that renders templates, and index the vocabulary for grammars.
    # A model that is refused either still serves the requests that do not need it.
    with contextlib.suppress(RefusalError):
        engine.processor.encode_chat([{"role": "user", "content": "Hi"}], None)
    with contextlib.suppress(RefusalError):
        form = StructuredOutputsParams(json_object=True)
        engine.processor.make_request([0], SamplingParams(structured_outputs=form, seed=0))


def serve(engine: Engine, options: ServerOptions, listener: socket.socket) -> None:
    """Answers requests on a bound socket until a signal comes. Call it in the main thread."""
    # A full collection would stall every stream while it walks the objects of JAX and the model.
    gc.collect()
    gc.freeze()
    # The engine's thread waits this long for the GIL whenever another one is busy.
    sys.setswitchinterval(0.001)
    # Uvicorn raises the signal again once it has drained, which would end the process right there.
    signal.signal(signal.SIGTERM, lambda *_: None)
    thread = EngineThread(engine)
    try:
        HTTPServer(thread, build_app(thread, options)).run([listener])
    finally:
        thread.stop()


class HTTPServer(uvicorn.Server):
    """Uvicorn, which at shutdown gives running requests some time and then fails them."""

    def __init__(self, thread: EngineThread, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            # asyncio's own loop releases the GIL for each write, which lets the engine go first.
            loop="asyncio",
            http="httptools",
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,  # It would hold each URL as the client sent it.
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS + 2,  # Time to send the errors.
        )
        super().__init__(config)
        self._thread = thread

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        [listener] = sockets or []
        host, port = listener.getsockname()[:2]
        try:
            await super().startup(sockets)
        except OSError as error:  # Another server took the port while the model was loading.
            raise RefusalError(f"cannot listen on {host!r}, port {port}: {error}") from None
        host = f"[{host}]" if ":" in host else host
        print(f"dsa-jax: serving at http://{host}:{port}", file=sys.stderr, flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(DRAIN_SECONDS, lambda: self._thread.stop(wait=False))
        await super().shutdown(sockets)


def _is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback
