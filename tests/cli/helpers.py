"""The options and the runner that the command tests share."""

import json

from geomcallback.cli.main import main
from tests.models import generate_markov_ids

SIZES = ["--tokens=256", "--context=16", "--documents=2"]


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


def write_id_file(directory):
    (path := directory / "ids.jsonl").write_text(json.dumps({"input_ids": generate_markov_ids(256)}))
    return path
