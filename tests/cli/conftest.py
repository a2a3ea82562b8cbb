import sys

import pytest

from geomcallback.data.documents import BUILTIN_TEXT_DIRECTORY
from tests.models import build_small_tokenizer
from tests.training import TrainingRun, corrupt_head_at_step


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A Trainer's run with a checkpoint and a probe every 2 steps, whose head is corrupted at step 5."""
    callback_options = {"texts": BUILTIN_TEXT_DIRECTORY, "tokens": 256, "context": 16, "documents": 2, "every": 2}
    options = {"tokenizer": build_small_tokenizer(), "save_every": 2, "after_update": corrupt_head_at_step(5)}
    return TrainingRun("huggingface", tmp_path_factory.mktemp("run"), callback_options, 8, **options).run_training()


@pytest.fixture(autouse=True)
def restore_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # `--loader` adds the working directory
