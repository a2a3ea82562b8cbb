import json
import re

import numpy as np
import pytest
import torch

from geomcallback import measure
from geomcallback.data.documents import BUILTIN_TEXT_DIRECTORY
from geomcallback.metrics.registry import METRIC_SPECS
from geomcallback.metrics.spec import MetricSpec
from tests.cli.helpers import SIZES, run_command
from tests.models import build_tiny_model, generate_markov_ids


def test_measure_prints_every_metric(trained, capsys):
    options = [*SIZES, "--along", "--neighbours=40", "--recurrences", "--generate=64", "--stress"]
    assert run_command("measure", trained.checkpoint(2), BUILTIN_TEXT_DIRECTORY, *options, "--json") == 0
    out, err = capsys.readouterr()
    printed, live = json.loads(out), trained.callback.history[1]
    assert (printed["corr_dim"], printed["perplexity"]) == pytest.approx((live.corr_dim, live.perplexity))
    assert all(printed[name] for name in ("fractal", "along", "neighbours", "generation", "stress", "bits_per_byte"))
    assert "documents: 2/2" in err
    assert run_command("measure", trained.checkpoint(2), *options[:-1]) == 0
    table = capsys.readouterr().out
    assert re.search(rf"corr_dim +{live.corr_dim:.4g}", table) and max(map(len, table.splitlines())) <= 100
    assert re.search(r"^ *2-how-a-forest-drinks\.txt +256 ", table, re.MULTILINE)


def compute_halved_logits(model, input_ids):
    return model(input_ids).logits / 2


def test_measure_takes_token_file_and_forward_and_prints_new_metric(tmp_path, capsys):
    (model := build_tiny_model()).save_pretrained(tmp_path)
    np.array(ids := generate_markov_ids(512), np.uint16).tofile(tmp_path / "val.bin")
    options = ["--token-dtype=uint16", f"--forward={__name__}:compute_halved_logits", "--json", *SIZES]
    METRIC_SPECS.append(MetricSpec(name="length", meaning="", healthy="", compute=lambda item: len(item.states)))
    try:
        assert run_command("measure", tmp_path, tmp_path / "*.bin", *options) == 0
    finally:
        METRIC_SPECS.pop()
    printed = json.loads(capsys.readouterr().out)
    expected = measure(model, [ids[:256], ids[256:]], context=16, forward=compute_halved_logits)
    assert printed["perplexity"] == pytest.approx(expected.perplexity) and printed["metrics"]["length"] == 256


def test_measure_refuses_missing_weights(tmp_path, capsys):
    build_tiny_model().model.save_pretrained(tmp_path)
    assert run_command("measure", tmp_path) == 2
    assert "lm_head.weight" in capsys.readouterr().err


def test_measure_runs_no_code_or_pickle_of_a_checkpoint(tmp_path, capsys):
    marker = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return marker.mkdir, ()

    build_tiny_model().config.save_pretrained(tmp_path / "pickled")
    torch.save({"weight": Payload()}, tmp_path / "pickled/pytorch_model.bin")
    (tmp_path / "coded").mkdir()
    (tmp_path / "coded/own.py").write_text(f"open({str(marker)!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "coded/config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    for directory, option in (("pickled", "--allow-pickle"), ("coded", "--trust-remote-code")):
        assert run_command("measure", tmp_path / directory) == 2
        assert option in capsys.readouterr().err and not marker.exists()
