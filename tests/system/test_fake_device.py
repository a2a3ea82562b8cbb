import os
import subprocess
import sys
from pathlib import Path


def test_device_cases_pass_on_fake_device():
    command = [sys.executable, "-m", "pytest", "-q", "tests/system/device_cases.py"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-9000:] + done.stderr[-2000:]
