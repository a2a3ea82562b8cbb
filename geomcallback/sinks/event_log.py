"""The TensorBoard event files of one directory."""

import io
import posixpath
import struct
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from geomcallback.history.files import StoredFile
from geomcallback.sinks.compat import SharedEventFile

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

# A record is its length (8 bytes), a checksum (4), the event, and another checksum (4).
_HEADER_SIZE, _FOOTER_SIZE = 12, 4


class EventLog:
    """Appends events to the trainer's event file if `writer` is given, and otherwise to a new one."""

    def __init__(self, directory: str, writer: "SummaryWriter | None") -> None:
        self._directory = directory
        self._shared_file = SharedEventFile(writer) if writer is not None else None
        # TensorBoard reads files in the order of their names, so those of one second need an order too.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}.{uuid.uuid4().hex[:8]}.geom"
        self._file = StoredFile(self._shared_file.url if self._shared_file else posixpath.join(directory, name))
        self.is_local = self._file.is_local
        self._file_exists = self._shared_file is not None
        self._lock = threading.Lock()
        self._pending_records: list[bytes] = []
        if self._shared_file:
            self._shared_file.try_append([])  # flushes the trainer's own events, for `iter_events`

    def append(self, step: int, values: list[Summary.Value]) -> None:
        """Write one event. If that fails, the next call writes it."""
        event = Event(wall_time=time.time(), step=step, summary=Summary(value=values))
        with self._lock:
            self._pending_records.append(event.SerializeToString())
            if not self._file_exists:
                version = Event(wall_time=event.wall_time, file_version="brain.Event:2").SerializeToString()
                self._file.replace(_frame_records([version, *self._pending_records]))
                self._file_exists = True
            elif not (self._shared_file and self._shared_file.try_append(self._pending_records)):
                self._file.append(_frame_records(self._pending_records))
            self._pending_records.clear()

    def iter_events(self, marker: bytes) -> Iterator[Event]:
        """Yield the directory's events whose serialized form contains `marker`, oldest first."""
        for file in self._list_files():
            yield from (_parse_frame(frame) for frame in _iter_frames(file) if marker in frame)

    def remove_events(self, marker: bytes, should_remove: Callable[[Event], bool]) -> None:
        """Remove events that contain `marker` from the files of earlier attempts. All others keep their bytes.

        TensorBoard's own way to purge would hide the trainer's tags too, and its Python loader ignores the first.
        """
        for file in self._list_files():
            if file.path != self._file.path:
                frames = list(_iter_frames(file))
                kept = [frame for frame in frames if not (marker in frame and should_remove(_parse_frame(frame)))]
                if len(kept) < len(frames):
                    file.replace(b"".join(kept))

    def _list_files(self) -> list[StoredFile]:
        root = StoredFile(self._directory)
        paths = root.filesystem.ls(root.path, detail=False) if root.filesystem.isdir(root.path) else []
        names = sorted(name for name in map(posixpath.basename, paths) if name.startswith("events.out.tfevents."))
        return [StoredFile(posixpath.join(self._directory, name)) for name in names]


def _frame_records(records: list[bytes]) -> bytes:
    buffer = io.BytesIO()
    for record in records:
        RecordWriter(buffer).write(record)
    return buffer.getvalue()


def _iter_frames(file: StoredFile) -> Iterator[bytes]:
    """Yield each complete record with its framing. TensorBoard's reader would verify checksums in Python."""
    remaining_size = file.get_size() or 0
    with file.filesystem.open(file.path, "rb") as stream:
        while len(header := stream.read(_HEADER_SIZE)) == _HEADER_SIZE:
            size = struct.unpack_from("<Q", header)[0] + _FOOTER_SIZE
            remaining_size -= _HEADER_SIZE + size
            if remaining_size < 0:
                return
            yield header + stream.read(size)


def _parse_frame(frame: bytes) -> Event:
    return Event.FromString(frame[_HEADER_SIZE:-_FOOTER_SIZE])
