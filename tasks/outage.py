"""Keeps a run working while Prefect's server is away. Storage holds the truth, so it can."""

import contextvars
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from uuid import UUID

import httpx
from prefect import flow_engine
from prefect.client.orchestration import get_client
from prefect.context import FlowRunContext

logger = logging.getLogger(__name__)

# A dead run's slot is freed sooner, by the automation that marks it Crashed.
LEASE_SECONDS = 1800.0
RENEWAL_SECONDS = 60.0
_LONGEST_WAIT_FOR_THE_UI_SECONDS = 5.0


def keep_runs_that_lose_their_lease() -> None:
    """Prefect cancels a run once it cannot renew its deployment's concurrency lease.

    Neither that nor the lease's five minutes is a setting, so for our flows, and no others, the
    engine is given another keeper.
    """
    name = "maintain_concurrency_lease"
    if (prefects_own := getattr(flow_engine, name, None)) is None:
        return

    def keeper(lease_id: UUID, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        run = FlowRunContext.get()
        ours = run and run.flow and run.flow.fn.__module__.startswith("onnxmill.")
        return _kept(lease_id) if ours else prefects_own(lease_id, *args, **kwargs)

    setattr(flow_engine, name, keeper)


class BestEffortSender:
    """Sends updates that nothing depends on. While one is stuck, later ones are dropped."""

    def __init__(self) -> None:
        self._sending: threading.Thread | None = None

    def send(self, update: Callable[[], None]) -> None:
        def try_to_send() -> None:
            try:
                update()
            except httpx.HTTPError as error:
                logger.debug("An update did not reach the UI, and the work goes on: %s", error)

        if not (self._sending and self._sending.is_alive()):
            self._sending = _in_background(try_to_send)
            self._sending.join(_LONGEST_WAIT_FOR_THE_UI_SECONDS)


@contextmanager
def _kept(lease_id: UUID) -> Iterator[None]:
    ended = threading.Event()

    def renew_until_ended() -> None:
        while _renew(lease_id):
            if ended.wait(RENEWAL_SECONDS):
                return
        # The server drops the lease as the run ends, a moment before this block does.
        if not ended.wait(RENEWAL_SECONDS):
            logger.warning(
                "Prefect's server has freed this run's concurrency slot. The run goes on, and "
                "another of its deployment may start beside it."
            )

    _in_background(renew_until_ended)
    try:
        yield
    finally:
        ended.set()


def _renew(lease_id: UUID) -> bool:
    """False once the server says that the lease is gone."""
    try:
        # A new client does not back off from a server that is down, so it finds it again soon.
        with get_client(sync_client=True) as client:
            client.renew_concurrency_lease(lease_id, LEASE_SECONDS)
    except Exception as error:
        if isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 410:
            return False
        logger.debug("The concurrency lease was not renewed this time: %s", error)
    return True


def _in_background(work: Callable[[], None]) -> threading.Thread:
    # Prefect finds its settings and the current run in the context.
    thread = threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True)
    thread.start()
    return thread
