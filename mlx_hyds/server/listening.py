"""The socket, and uvicorn on it."""

import ipaddress
import socket
from contextlib import nullcontext

import uvicorn
from rich.console import Console, RenderableType
from rich.live import Live

from mlx_hyds.errors import InputError
from mlx_hyds.server.access import Access
from mlx_hyds.server.app import create_app
from mlx_hyds.server.live_view import view
from mlx_hyds.server.service import Service

BACKLOG = 2048  # agents open many connections at once
TICKS_PER_REFRESH = 5  # uvicorn has ten a second


def listen(access: Access, port: int) -> socket.socket:
    """Opens the port. Call it before the model is loaded, so that a busy one costs no load."""
    family = socket.AF_INET6 if ":" in access.host else socket.AF_INET
    try:
        listener = socket.create_server((access.host, port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError, TypeError) as error:
        raise InputError(f"cannot listen on {access.host} port {port}: {error}") from None
    if access.api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        listener.close()
        raise InputError(f"other machines can reach --host {access.host}: set --api-key too")
    # Connections inherit this. Without it a token waits for the last one to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server(uvicorn.Server):
    """Serves until it is interrupted, `should_exit` is set, or the engine dies.

    Given a `terminal`, it keeps a live view there.
    """

    def __init__(
        self,
        service: Service,
        access: Access,
        listener: socket.socket,
        terminal: Console | None = None,
    ) -> None:
        config = uvicorn.Config(
            create_app(service, access),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=120,  # longer than clients keep an idle connection
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)
        self.service, self.listener = service, listener
        self._live = terminal and Live(
            console=terminal,
            get_renderable=self._view,
            auto_refresh=False,  # its thread would read the tasks as the event loop changes them
            transient=True,
            redirect_stdout=False,
        )
        host = f"[{access.host}]" if ":" in access.host else access.host
        self.url = f"http://{host}:{listener.getsockname()[1]}/v1"

    def serve_forever(self) -> None:
        self.run([self.listener])

    async def main_loop(self) -> None:
        # Here, since uvicorn ends by raising its signal again, which may leave the cursor hidden.
        with self._live or nullcontext():
            await super().main_loop()

    async def on_tick(self, counter: int) -> bool:
        if self._live and counter % TICKS_PER_REFRESH == 0:
            self._live.refresh()
        return await super().on_tick(counter) or self.service.engine.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.service.stop()
        await super().shutdown(sockets)

    def _view(self) -> RenderableType:
        engine = self.service.engine
        return view(self.service.activity, engine.memory_use(), engine.loaded)
