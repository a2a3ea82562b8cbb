"""What is particular to `GeomMonitor`."""

import math
import pickle

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from torch import nn

from geomcallback import GeomMonitor, read_history
from tests.models import GruLanguageModel, build_tiny_model, generate_markov_ids
from tests.training import get_steps, read_scalars

TEXTS = [generate_markov_ids(256, 5)]
IDS = torch.tensor(generate_markov_ids(64)).view(4, 16)


def build_monitor(directory, model=None, **options):
    return GeomMonitor(model or GruLanguageModel(), TEXTS, log_dir=directory, **{"context": 8, "every": 2} | options)


def compute_loss(model):
    return nn.functional.cross_entropy(model(IDS)[:, :-1].mT.float(), IDS[:, 1:])


def test_step_returns_the_record_of_step_0(tmp_path):
    monitor = build_monitor(tmp_path)
    assert [record.step for step in range(1, 5) if (record := monitor.step(step))] == [0, 2, 4]
    assert build_monitor(tmp_path, every=1).step(0).step == 0


@pytest.mark.parametrize("is_fused", [False, True])
def test_loss_scaler_skips_raise_no_alert_but_a_real_nan_does(tmp_path, is_fused):
    model = GruLanguageModel()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=is_fused), torch.amp.GradScaler("cpu")
    monitor = build_monitor(tmp_path, model, every=100)
    for step in range(1, 9):
        loss = compute_loss(model) * (math.inf if step == 4 else 1)
        scaler.scale(loss).backward()
        model.head.weight.grad[0, 0] *= math.inf if step in (1, 3) else 1
        scaler.unscale_(optimizer)
        grad_norm = nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        if step == 6:
            model.head.weight.data.fill_(math.nan)
        monitor.step(step, loss, grad_norm)
    assert [(alert.kind, alert.step) for alert in monitor.alerts] == [("non_finite", 7)]


def test_harmless_spike_triggers_a_check_and_no_alert(tmp_path):
    monitor = build_monitor(tmp_path, every=100)
    for step in range(1, 40):
        monitor.step(step, {25: 9.0, 33: 1.0}.get(step, 5 + 0.01 * (step % 3)))
    assert [(check.step, check.trigger) for check in monitor.health_checks if check.trigger] == [
        (25, "spike"),
        (33, "fall"),
    ]
    assert not monitor.alerts


def test_step_statistics_survive_a_resume(tmp_path):
    first, resumed = build_monitor(tmp_path, every=100), build_monitor(tmp_path, every=100)
    for step in range(1, 16):
        first.step(step, 5 + 0.01 * (step % 3))
    resumed.load_state_dict(first.state_dict())
    resumed.step(16, 9.0)
    assert resumed.health_checks[-1].trigger == "spike"


@pytest.mark.parametrize(("dtype", "kinds"), [(torch.bfloat16, ["logit_drift"]), (torch.float32, [])])
def test_logit_drift_depends_on_the_autocast_dtype(tmp_path, dtype, kinds):
    model = GruLanguageModel()
    monitor = build_monitor(tmp_path, model, every=100)
    pickle.dumps(model._forward_pre_hooks)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        model(IDS)
    monitor.step(1)
    model.head.bias.data += 300
    monitor.step(20)
    assert [alert.kind for alert in monitor.alerts] == kinds and not model._forward_pre_hooks


def test_alerts_option_disables_a_kind_or_sets_its_threshold(tmp_path):
    def list_kinds(alerts):
        model = build_tiny_model()
        monitor = build_monitor(tmp_path, model, every=100, alerts=alerts)
        model.model.layers[0].self_attn.q_proj.weight.data *= 1e4
        for step in (1, 20, 40):
            monitor.step(step)
        return [alert.kind for alert in monitor.alerts]

    assert list_kinds(None) == ["attention_logit_growth"]
    assert list_kinds({"attention_logit_growth": False}) == list_kinds({"attention_logit_growth": 1e6}) == []


def test_two_jobs_resumed_into_one_directory_log_no_step_twice(tmp_path):
    original = build_monitor(tmp_path)
    original.step(2)
    jobs = [build_monitor(tmp_path) for _ in range(2)]
    for job in jobs:
        job.load_state_dict(original.state_dict())
    for step in (4, 6):
        for job in jobs:
            job.step(step)
    for directory in (tmp_path, tmp_path / "geom-2"):
        assert get_steps(read_history(directory)) == [0, 2, 4, 6]
    assert [step for step, _ in read_scalars(tmp_path)["geom/stage"]] == [0, 2, 4, 6] * 2


class ObjectStore(MemoryFileSystem):
    """Like gcsfs, it truncates a file that is opened for appending."""

    protocol = "objects"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("objects://"))

    def _open(self, path, mode="rb", **options):
        return super()._open(path, mode.replace("a", "w"), **options)


def test_remote_directory_that_cannot_append_keeps_everything(tmp_path):
    fsspec.register_implementation("objects", ObjectStore, clobber=True)
    url, model = f"objects://bucket/{tmp_path.name}", GruLanguageModel()
    monitor = build_monitor(url, model, on_alert="checkpoint")
    for step in range(1, 7):
        monitor.step(step, math.nan if step == 5 else 5.0)
    monitor.close()
    stored = read_history(url)
    assert (get_steps(stored), stored.alerts) == ([0, 2, 4, 6], monitor.alerts)
    ObjectStore().get(url, str(tmp_path / "copy"), recursive=True)
    assert [step for step, _ in read_scalars(tmp_path)["geom/corr_dim"]] == [0, 2, 4, 6]
    model.load_state_dict(torch.load(tmp_path / "copy/geom-alert-step=5.pt"))


@pytest.mark.gpu
def test_step_signals_on_a_gpu_add_no_synchronization(tmp_path):
    monitor = build_monitor(tmp_path, GruLanguageModel().cuda(), every=100)
    monitor.step(1)
    values = torch.tensor([5.0] * 5 + [math.nan, 5.0], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in range(2, 8):
            monitor.step(step, values[step - 2], values[0])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    monitor.step(8, values[6], values[0])
    assert [(alert.kind, alert.since, alert.step) for alert in monitor.alerts] == [("non_finite", 7, 8)]
