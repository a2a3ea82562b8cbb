"""State maps for TensorBoard's projector.

`SummaryWriter.add_embedding` would rewrite the directory's config with its own embeddings only.
"""

import io
import posixpath
from collections.abc import Callable

import numpy as np
from google.protobuf import text_format
from tensorboard.plugins.projector.projector_config_pb2 import ProjectorConfig

from geomcallback.geometry.recurrences import StateMap
from geomcallback.history.files import StoredFile

_TAG = "geom_states"


def write_state_map(directory: str, step: int, state_map: StateMap) -> None:
    """Add the map of one step. Points are labelled by position, and by token if `state_map` has labels."""
    tensor_path, metadata_path = (f"{step:05d}/{_TAG}/{name}.tsv" for name in ("tensors", "metadata"))
    coordinates = io.BytesIO()
    np.savetxt(coordinates, state_map.coordinates, "%.3f", "\t")
    rows = list(map(str, state_map.positions))
    if state_map.labels:
        rows = ["token\tposition", *(f"{label!r}\t{row}" for label, row in zip(state_map.labels, rows, strict=True))]
    StoredFile(posixpath.join(directory, tensor_path)).replace(coordinates.getvalue())
    StoredFile(posixpath.join(directory, metadata_path)).replace("".join(row + "\n" for row in rows).encode())
    file, config = _read_config(directory)
    if all(embedding.tensor_path != tensor_path for embedding in config.embeddings):
        config.embeddings.add(tensor_name=f"{_TAG}:{step:05d}", tensor_path=tensor_path, metadata_path=metadata_path)
        file.replace(text_format.MessageToString(config).encode())


def clean_state_maps(directory: str, is_abandoned: Callable[[int], bool], keeps_labels: bool) -> None:
    """Unlist the maps of abandoned steps. Unless `keeps_labels`, remove the tokens from every map's labels."""
    file, config = _read_config(directory)
    for embedding in list(config.embeddings):
        tag, _, step = embedding.tensor_name.partition(":")
        if tag != _TAG:
            continue
        metadata = StoredFile(posixpath.join(directory, embedding.metadata_path))
        if not keeps_labels and metadata.get_size() and (content := metadata.read()).startswith(b"token\t"):
            metadata.replace(b"".join(row.rpartition(b"\t")[2] + b"\n" for row in content.splitlines()[1:]))
        if is_abandoned(int(step)):
            config.embeddings.remove(embedding)
            file.replace(text_format.MessageToString(config).encode())


def _read_config(directory: str) -> tuple[StoredFile, ProjectorConfig]:
    file = StoredFile(posixpath.join(directory, "projector_config.pbtxt"))
    return file, text_format.Parse(file.read() if file.get_size() else b"", ProjectorConfig())
