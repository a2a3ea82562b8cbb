"""The recipes of docs/development.md, applied literally to a copy of the package."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
RECIPE = re.compile(r"Create `(\S+)`:\n\n```python\n(.*?)```\n\nAdd `(.*?)` to `(\w+)` in `(\S+)`", re.DOTALL)
PROGRAM = """
import json, torch, geomcallback
from geomcallback.cli.main import main
from tests.models import build_tiny_model, generate_markov_ids

class SimpleTrainer:
    model, directory = build_tiny_model(), "run/geom"

trainer, ids = SimpleTrainer(), generate_markov_ids(256)
callback = geomcallback.GeomCallback([ids], context=8)
callback.on_start(trainer), callback.on_update(trainer, 1, 5.3), callback.on_finish(trainer)
trainer.model.config.save_pretrained("run")
torch.save(trainer.model.state_dict(), "run/step-7.weights")
open("ids.jsonl", "w").write(json.dumps({"input_ids": ids}))
assert main(["sweep", "run", "ids.jsonl"]) == 0
swept = geomcallback.read_history("run/geom-sweep")
assert swept.history[0].corr_dim == callback.history[0].corr_dim
steps = [[probe.step for probe in source.history] for source in (callback, swept)]
json.dump({"steps": steps, "kinds": [alert.kind for alert in callback.alerts]}, open("result.json", "w"))
"""


def test_each_extension_takes_one_file_and_one_registry_line(tmp_path):
    shutil.copytree(ROOT / "geomcallback", tmp_path / "geomcallback")
    recipes = RECIPE.findall((ROOT / "docs/development.md").read_text())
    assert len(recipes) == 5
    for path, code, line, name, registry_path in recipes:
        (tmp_path / path).write_text(code)
        source = (tmp_path / registry_path).read_text()
        end = re.search(rf"^{name}\b.*?^(?=[\]}}])", source, re.DOTALL | re.MULTILINE).end()
        (tmp_path / registry_path).write_text(f"{source[:end]}    {line}\n{source[end:]}")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT, ROOT / "kernels")))}
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, check=True)
    assert json.loads((tmp_path / "result.json").read_text()) == {"steps": [[0, 1], [7]], "kinds": ["high_perplexity"]}
    assert json.loads((tmp_path / "run/geom/latest.json").read_text())["geom/peak_surprisal"] > 5
