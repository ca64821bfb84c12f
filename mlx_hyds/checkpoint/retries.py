"""Retry requests to the hub through outages and rate limits, until they are cancelled."""

import contextlib
import sys
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, InvalidStateError, wait
from typing import TypeVar

from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx, parse_ratelimit_headers

FIRST_PAUSE, MAX_PAUSE = 0.5, 30  # seconds; the pauses double from one to the other
MAX_RETRIES = 65  # in a row without progress, which is half an hour of pauses
NOTICED_PAUSE = 4  # from here on the user is told why nothing moves

T = TypeVar("T")


class Retries:
    """Runs the requests for one repository. Any thread may call `run` or `cancel`."""

    def __init__(self) -> None:
        self._cancelled: Future = Future()
        self._noticed = threading.Lock()  # held by the one request that reports an outage

    @property
    def cancelled(self) -> bool:
        return self._cancelled.done()

    def cancel(self) -> None:
        """Make every `run`, now or later, raise `CancelledError` at once."""
        with contextlib.suppress(InvalidStateError):  # cancelled before
            self._cancelled.set_result(None)

    def run(self, request: Callable[[], T], progress: Callable[[], int] = int) -> T:
        """Call `request` until it returns or fails for good.

        `progress` counts what the attempts have achieved. When it grows, the pauses start over.
        """
        failures, noticed = 0, False
        try:
            while True:
                before = progress()
                try:
                    return self._attempt(request)
                except httpx.HTTPError as error:
                    failures = failures if progress() == before else 0
                    if failures == MAX_RETRIES or not is_transient(error):
                        raise
                    pause = max(min(FIRST_PAUSE * 2**failures, MAX_PAUSE), _time_to_reset(error))
                    if pause >= NOTICED_PAUSE and self._noticed.acquire(blocking=False):
                        noticed = True
                        notice = f"Waiting for the hub ({describe(error)}). Ctrl-C stops."
                        print(f"\n{notice}", file=sys.stderr)
                self.sleep(pause)
                failures += 1
        finally:
            if noticed:
                self._noticed.release()

    def sleep(self, seconds: float) -> None:
        wait([self._cancelled], seconds)

    def _attempt(self, request: Callable[[], T]) -> T:
        """Call `request` so that the caller can leave while it waits on a socket.

        Ctrl-C reaches the main thread. Any other thread hands the request to a daemon.
        """
        if threading.current_thread() is threading.main_thread() and not self.cancelled:
            return request()
        outcome: Future[T] = Future()

        def call() -> None:
            try:
                outcome.set_result(request())
            except BaseException as error:
                outcome.set_exception(error)

        if not self.cancelled:
            threading.Thread(target=call, name="hub", daemon=True).start()
            wait([outcome, self._cancelled], return_when=FIRST_COMPLETED)
        if self.cancelled:
            raise CancelledError
        return outcome.result()


def describe(error: Exception) -> str:
    """An error in one line, without the signature of an address."""
    if isinstance(error, HfHubHTTPError):
        reply = error.response
        status = f"{reply.status_code} {reply.reason_phrase} from {reply.url.host}"
        return ": ".join([status, *(error.server_message or "").splitlines()[:1]])
    return str(error).strip().partition("\n")[0] or type(error).__name__


def is_transient(error: httpx.HTTPError) -> bool:
    """Whether the same request may succeed later."""
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code in (408, 429) or error.response.is_server_error
    return isinstance(error, httpx.TransportError)


def _time_to_reset(error: httpx.HTTPError) -> int:
    """The seconds that the reply asks us to wait, or 0. The hub rounds them down."""
    if not isinstance(error, HfHubHTTPError):
        return 0
    limit = parse_ratelimit_headers(error.response.headers)
    if limit and not limit.remaining:
        return limit.reset_in_seconds + 1
    seconds = error.response.headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0
