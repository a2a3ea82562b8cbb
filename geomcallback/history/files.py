"""Files that grow during a run, on a local disk or in any store that fsspec reaches."""

import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import fsspec
from fsspec.implementations.local import LocalFileSystem


@contextmanager
def truncate_on_failure(path: str) -> Iterator[None]:
    """If the block fails, as on a full disk, remove the partial record that it appended to a local file."""
    size = os.path.getsize(path) if os.path.isfile(path) else None
    try:
        yield
    except OSError:
        if size is not None:
            with suppress(OSError):
                os.truncate(path, size)
        raise


class StoredFile:
    """A file at a path or URL. A failed write leaves its earlier content intact."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.filesystem, self.path = fsspec.core.url_to_fs(url)
        self.is_local = isinstance(self.filesystem, LocalFileSystem)
        self._remote_content: bytes | None = None

    def exists(self) -> bool:
        """Return whether a file or directory exists at this path."""
        return bool(self.filesystem.exists(self.path))

    def get_size(self) -> int | None:
        """Return the size in bytes, or None if the file does not exist."""
        self.filesystem.invalidate_cache(posixpath.dirname(self.path))
        return int(self.filesystem.size(self.path)) if self.filesystem.isfile(self.path) else None

    def read(self) -> bytes:
        """Return the whole content."""
        return bytes(self.filesystem.cat_file(self.path))

    def replace(self, content: bytes) -> None:
        """Write `content` atomically, creating the directory."""
        directory = posixpath.dirname(self.path)
        self.filesystem.makedirs(directory, exist_ok=True)
        if not self.is_local:  # an object store replaces an object atomically
            self.filesystem.pipe_file(self.path, content)
            self._remote_content = content
            return
        temporary_path = posixpath.join(directory, f".geom-{uuid.uuid4().hex}.tmp")
        try:
            self.filesystem.pipe_file(temporary_path, content)
            os.replace(temporary_path, self.path)
        finally:
            with suppress(OSError):
                os.remove(temporary_path)

    def append(self, content: bytes) -> None:
        """Add `content` to an existing file. Remote files are rewritten, as some stores truncate on append."""
        if self.is_local:
            with truncate_on_failure(self.path), open(self.path, "ab") as file:
                file.write(content)
        else:
            self.replace((self._remote_content or self.read()) + content)


def validate_writable(directory: str) -> None:
    """Raise OSError, naming `directory`, unless files can be created in it."""
    file = StoredFile(posixpath.join(directory, f".geom-{uuid.uuid4().hex}.tmp"))
    try:
        file.replace(b"")
        file.filesystem.rm_file(file.path)
    except OSError as error:
        raise OSError(error.errno, f"the log directory {directory} is not writable: {error.strerror}") from error
