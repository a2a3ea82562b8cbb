"""Finds the checkpoints of a run, in a directory or on the hub."""

import fnmatch
import glob
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from torch import nn

from geomcallback.checkpoints import names
from geomcallback.checkpoints.base import CheckpointLoader, CheckpointMetadata, LoadOptionError, LoadOptions
from geomcallback.checkpoints.function import FunctionLoader, has_checkpoint_name
from geomcallback.checkpoints.huggingface import load_pretrained
from geomcallback.checkpoints.registry import CHECKPOINT_LOADERS
from geomcallback.errors import format_error

logger = logging.getLogger("geomcallback")

type Fingerprint = tuple[tuple[str, int, int], ...]

MAX_SEARCH_DEPTH = 4


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that was found.

    Attributes:
        step: The training step.
        name: The path, or `repository@revision`.
        load_model: Loads the model.
        stage: The training stage in the name. The step may restart in each, so each has its own curve.
        metadata: What the checkpoint records about its run.
        fingerprint: The sizes and modification times of its files when it was found. None on the hub.
    """

    step: int
    name: str
    load_model: Callable[[], nn.Module] = field(compare=False)
    stage: str = ""
    metadata: CheckpointMetadata = field(default_factory=CheckpointMetadata, compare=False)
    fingerprint: Fingerprint | None = None

    def has_changed(self) -> bool:
        """Return whether its files were written or deleted since it was found."""
        return self.fingerprint is not None and compute_fingerprint(Path(self.name)) != self.fingerprint


def compute_fingerprint(path: Path) -> Fingerprint:
    """Return the name, size and modification time of each file in `path`. Empty if it has been deleted."""
    try:
        files = sorted(root / name for root, _, file_names in path.walk() for name in file_names) or [path]
        return tuple((str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in files)
    except OSError:
        return ()


def find_loader(path: Path) -> CheckpointLoader | None:
    """Return the first registered loader that matches `path`."""
    return next((loader for loader in CHECKPOINT_LOADERS if loader.matches(path)), None)


class DirectoryScanner:
    """Lists the checkpoints in a run's directory. It reads the metadata of an unchanged checkpoint only once."""

    def __init__(self, directory: Path, options: LoadOptions, loader_name: str | None, pattern: str | None) -> None:
        if re.match(r"\w\w+:/", str(directory)):
            raise LoadOptionError(f"RUN must be a local or mounted directory, got the URL {directory}")
        self._directory, self._options, self._pattern = directory, options, pattern
        self._function_loader = FunctionLoader(loader_name) if loader_name else None
        self._cache: dict[Path, tuple[Fingerprint, Checkpoint | None]] = {}

    def scan(self) -> list[Checkpoint]:
        """Return the checkpoints in step order. Of those with one step, a name that states the step comes first.

        Raises:
            LoadOptionError: The directory holds several runs, or its checkpoints need an option.
        """
        previous_cache, self._cache = self._cache, {}
        for path, loader in self._find_paths():
            if fingerprint := compute_fingerprint(path):
                cached_fingerprint, checkpoint = previous_cache.get(path, ((), None))
                if cached_fingerprint != fingerprint:
                    checkpoint = self._build_checkpoint(path, loader, fingerprint)
                self._cache[path] = fingerprint, checkpoint
        checkpoints = [checkpoint for _, checkpoint in self._cache.values() if checkpoint]
        self._validate_single_run(checkpoints)
        return sorted(checkpoints, key=lambda item: (item.step, is_overwritten(item), item.name))

    def explain_empty_result(self) -> str:
        """Return the message for a scan that found no checkpoint."""
        message = f"found no checkpoints in {self._directory}"
        if self._pattern:
            requirement = "a step in their name" if self._function_loader else "a known format; see --loader"
            return f"{message} that match --pattern {self._pattern!r} and have {requirement}"
        if self._function_loader:
            return f"{message}: no directory or weight file has a step in its name; select them with --pattern"
        if example := next(filter(has_checkpoint_name, _list_directory(self._directory)), None):
            return f"{message} in a known format; to read {example.name}, pass --loader MODULE:FUNCTION"
        return f"{message}: expected Hugging Face, PEFT or Lightning checkpoints, or --loader and --pattern"

    def _find_paths(self) -> list[tuple[Path, CheckpointLoader]]:
        if self._pattern is None:
            return list(self._search(self._directory, MAX_SEARCH_DEPTH))
        matches = glob.glob(self._pattern, root_dir=self._directory, recursive=True)
        paths = [
            self._directory / match for match in matches if not any(map(names.is_temporary, Path(match).parts[-2:]))
        ]
        return [(path, loader) for path in paths if (loader := self._function_loader or find_loader(path))]

    def _search(self, directory: Path, depth: int) -> Iterator[tuple[Path, CheckpointLoader]]:
        loaders = {path: self._match(path) for path in _list_directory(directory)}
        found = [(path, loader) for path, loader in loaders.items() if loader]
        yield from found
        # Beside numbered checkpoint directories, any other directory is another run or is not a checkpoint.
        if depth > 1 and not any(has_checkpoint_name(path) and path.suffix != ".ckpt" for path, _ in found):
            for path, loader in loaders.items():
                if loader is None and path.is_dir():
                    yield from self._search(path, depth - 1)

    def _match(self, path: Path) -> CheckpointLoader | None:
        if self._function_loader:
            return self._function_loader if self._function_loader.matches(path) else None
        return find_loader(path)

    def _build_checkpoint(self, path: Path, loader: CheckpointLoader, fingerprint: Fingerprint) -> Checkpoint | None:
        relative_path = path.relative_to(self._directory) if path.is_relative_to(self._directory) else path
        step, metadata, problem = names.find_step(*relative_path.parts), CheckpointMetadata(), "its name has no step"
        try:
            metadata = loader.read_metadata(path, self._options)
        except LoadOptionError:
            raise
        except Exception as error:  # if its step is known, loading it reports the cause
            problem = format_error(error)
        if (step := step if metadata.step is None else metadata.step) is None:
            logger.warning("skipped %s: %s", path, problem)
            return None
        load_model = partial(loader.load_model, path, self._options)
        return Checkpoint(step, str(path), load_model, names.find_stage(path.name), metadata, fingerprint)

    def _validate_single_run(self, checkpoints: list[Checkpoint]) -> None:
        paths = [Path(checkpoint.name) for checkpoint in checkpoints]
        run_ids = {checkpoint.metadata.run_id for checkpoint in checkpoints} - {None}
        directories = {path.parent if run_ids else self._get_run_directory(path) for path in paths}
        if len(directories) > 1 and len(run_ids) != 1:
            raise LoadOptionError(
                f"{self._directory} holds checkpoints of several runs; "
                f"give the directory of one, such as {min(directories)}"
            )

    def _get_run_directory(self, path: Path) -> Path:
        """Return the directory above the components of `path` that vary from step to step."""
        directory = path.parent
        while directory != self._directory and re.search("(epoch|step)=", directory.name):
            directory = directory.parent  # part of a Lightning file name
        if directory == path.parent and names.find_step(path.name) is None:
            numbered = (item for item in path.parents if item != self._directory and has_checkpoint_name(item))
            return next((item.parent for item in numbered if item.is_relative_to(self._directory)), directory)
        return directory


def is_overwritten(checkpoint: Checkpoint) -> bool:
    """Return whether `checkpoint` is an alias such as `last.ckpt`, which will hold another step later."""
    path = Path(checkpoint.name)
    return checkpoint.fingerprint is not None and bool(
        re.fullmatch(r"(last|latest|best)\D*(-v\d+)?(\.\w+)?", path.name)
    )


def _list_directory(directory: Path) -> list[Path]:
    with suppress(OSError):  # not created yet, or deleted by rotation
        return sorted(path for path in directory.iterdir() if not names.is_temporary(path.name))
    return []


def list_hub_checkpoints(
    repository: str, options: LoadOptions, revisions: str | None, pattern: str | None
) -> list[Checkpoint]:
    """Return the comma-separated `revisions`, or else the branches that have a step, in step order.

    Raises:
        ValueError: A revision has no step, or two have the same stage and step.
    """
    if revisions is None:
        from huggingface_hub import list_repo_refs

        branches = [branch.name for branch in list_repo_refs(repository).branches]
    else:
        branches = [revision.strip() for revision in revisions.split(",")]
    steps = {branch: names.find_step(branch) for branch in fnmatch.filter(branches, pattern or "*")}
    # Branches such as `sft-step100` and `dpo-step100` are stages too.
    prefixes = {branch: match[1] for branch in steps if (match := re.match(r"(\D*?)[-_]?step", branch))}
    checkpoints: dict[tuple[int, str], Checkpoint] = {}
    for branch, step in steps.items():
        if step is None:
            if revisions is not None:
                raise ValueError(f"the revision {branch!r} has no step; expected a name such as step1000")
            continue
        prefix = prefixes.get(branch, "").replace("/", "-") if len(set(prefixes.values())) > 1 else ""
        stage = names.find_stage(branch) or prefix
        if other := checkpoints.get((step, stage)):
            raise ValueError(f"{other.name} and {branch} have the same step; select one series with --pattern")
        load_model = partial(load_pretrained, repository, options, branch)
        checkpoints[step, stage] = Checkpoint(step, f"{repository}@{branch}", load_model, stage)
    return [checkpoints[key] for key in sorted(checkpoints)]
