"""Runs a sink's slow work off the training thread."""

import atexit
import logging
import threading
from collections import deque
from collections.abc import Callable

from geomcallback.errors import ErrorGuard

logger = logging.getLogger("geomcallback")
_MAX_PENDING_JOBS = 10_000  # beyond this the oldest are dropped; the history file still has their values
_JOIN_TIMEOUT_SECONDS = 20.0


class BackgroundWorker:
    """Runs jobs in order on a daemon thread, which exists only while jobs are pending.

    Args:
        task: Completes the sentence "could not ..." in the log, if a job fails.
    """

    def __init__(self, task: str) -> None:
        self._task = task
        self._jobs: deque[Callable[[], object]] = deque(maxlen=_MAX_PENDING_JOBS)
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._guard = ErrorGuard()

    def submit(self, job: Callable[[], object]) -> None:
        """Queue `job`, and return at once."""
        with self._lock:
            self._jobs.append(job)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run_jobs, name="geomcallback", daemon=True)
                self._thread.start()
                atexit.register(self.join)

    def join(self, timeout: float = _JOIN_TIMEOUT_SECONDS) -> None:
        """Wait up to `timeout` seconds for the pending jobs."""
        if (thread := self._thread) is not None:
            thread.join(timeout)
            if thread.is_alive():
                logger.warning(
                    "could not %s within %g seconds; %d jobs are pending", self._task, timeout, len(self._jobs)
                )

    def _run_jobs(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._thread = None
                    atexit.unregister(self.join)
                    return
                job = self._jobs.popleft()
            with self._guard.suppress(self._task):
                job()
