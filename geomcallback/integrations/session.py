"""What a `GeomCallback` keeps between trainers, runs and processes."""

import json
import multiprocessing
import os
import tempfile
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from geomcallback.config import MonitorConfig
from geomcallback.history.run_history import RunHistory
from geomcallback.history.schema import JsonObject
from geomcallback.history.state import SavedState


@dataclass
class CallbackSession:
    """It can be pickled.

    Attributes:
        config: The user's options.
        name: Unique to the callback, and shared by its copies in worker processes.
        state: The state of the last run, or of the checkpoint that was loaded.
        run_history: The curve of that state, or of the current run.
    """

    config: MonitorConfig
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    state: JsonObject | None = None
    run_history: RunHistory | None = None

    def load_state(self, state: JsonObject | None) -> None:
        """Take over the state of a checkpoint. Raises ValueError if it has a newer format."""
        self.state = state
        self.run_history = SavedState.from_dict(state).parse_history() if state else None

    def export_state(self) -> JsonObject | None:
        """Return `state` in the form that may be published, which a version-1 state is not."""
        return SavedState.from_dict(self.state).redact(self.config.log_text).to_dict() if self.state else None

    def send_to_parent_process(self) -> None:
        """In a worker that a trainer spawned or forked, leave `state` for the callback in the parent process."""
        if (parent := multiprocessing.parent_process()) and parent.pid:
            descriptor = os.open(self._get_transfer_path(parent.pid), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            with open(descriptor, "w", encoding="utf-8") as file:
                json.dump(self.state, file)

    def receive_from_worker_process(self) -> None:
        """Take over the state that a worker process left, if there is one."""
        path = self._get_transfer_path(os.getpid())
        with suppress(FileNotFoundError):
            self.load_state(json.loads(path.read_bytes()))
            path.unlink()

    def _get_transfer_path(self, parent_pid: int) -> Path:
        return Path(tempfile.gettempdir(), f"geomcallback-{self.name}-{parent_pid}.json")
