"""Each feature of a run leaves training bit-identical, and the number that of the real logits."""

import copy

import peft
import pytest
import torch

from geomcallback import GeomCallback
from tests import reference
from tests.models import build_small_tokenizer, build_tiny_model, generate_markov_ids
from tests.training import TRAINERS, TrainingRun, assert_same_training, build_rows, get_steps

IDS = generate_markov_ids(256, 9)
GEOM = {"texts": [IDS], "context": 16, "every": 2, "stride": 1}
HF, PL = TRAINERS


def dropping():
    return build_tiny_model(attention_dropout=0.1)


def build_checkpointed_model():
    model = dropping()
    model.gradient_checkpointing_enable()
    return model


def make_lora_factory(*targets):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=list(targets), lora_dropout=0.1, lora_alpha=256)
    return lambda: peft.get_peft_model(dropping(), config)


def build_prompt_tuned_model():
    return peft.get_peft_model(dropping(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5))


CASES = {
    "bf16 mixed, huggingface": (HF, dropping, {"bf16": True}),
    "bf16 mixed, lightning": (PL, dropping, {"precision": "bf16-mixed"}),
    "bf16 weights, huggingface": (HF, lambda: dropping().bfloat16(), {}),
    "bf16 weights, lightning": (PL, dropping, {"precision": "bf16-true"}),
    "accumulation, huggingface": (HF, build_checkpointed_model, {"gradient_accumulation_steps": 3}),
    "accumulation, lightning": (PL, build_checkpointed_model, {"accumulate_grad_batches": 3}),
    "lora": (HF, make_lora_factory("q_proj", "v_proj"), {}),
    "lora on the head": (HF, make_lora_factory("q_proj", "lm_head"), {}),
    "prompt tuning": (HF, build_prompt_tuned_model, {}),
    "lora, lightning": (PL, make_lora_factory("q_proj", "lm_head"), {}),
}


def assert_measured(probe, model):
    vars(model).pop("forward", None)  # Accelerate's autocast
    model = copy.deepcopy(model).cpu().float().eval()
    expected = reference.measure(lambda ids: model(input_ids=ids).logits, IDS, 16)
    assert probe.corr_dim == pytest.approx(expected.dimension, rel=0.02 if torch.cuda.is_available() else 0.005)
    assert probe.perplexity == pytest.approx(expected.perplexity, rel=1e-3)


def check(integration, make, options, directory):
    monitored, plain = (
        TrainingRun(integration, directory / str(bool(geom)), geom, 4, make(), options=options).run_training()
        for geom in (GEOM, None)
    )
    assert_same_training(monitored, plain)
    assert get_steps(monitored.callback) == [0, 2, 4]
    return monitored


@pytest.mark.parametrize("case", CASES)
def test_training_feature_changes_neither_training_nor_the_number(case, tmp_path):
    run = check(*CASES[case], tmp_path)
    assert_measured(run.callback.history[-1], run.model)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp16_mixed_precision_is_bit_identical(device, tmp_path):
    from lightning.pytorch.plugins import MixedPrecision

    class FreshScalerOptions(dict):  # a scaler has state, so each run needs its own
        def __ror__(self, other):
            plugin = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device))
            return other | {"plugins": [plugin], "accelerator": device}

    run = check(PL, dropping, FreshScalerOptions(), tmp_path)
    assert_measured(run.callback.history[-1], run.model)


@pytest.mark.parametrize("integration", [HF, PL, "loop"])
def test_compiled_training_is_not_recompiled(integration, tmp_path):
    graphs = {}

    def run(geom):
        def backend(graph, inputs):
            graphs[bool(geom)] = graphs.get(bool(geom), 0) + 1
            return graph.forward

        torch.compiler.reset()
        model = dropping()
        if integration == HF:
            model.compile(backend=backend)
        else:
            model = torch.compile(model, backend=backend)
        options = {"limit_val_batches": 0} if integration == PL else {}
        return TrainingRun(integration, tmp_path / str(bool(geom)), geom, 4, model, options=options).run_training()

    monitored = run(GEOM)
    assert_same_training(monitored, run(None))
    assert graphs[True] == graphs[False] > 0
    assert get_steps(monitored.callback) == [0, 2, 4]


@pytest.mark.slow
def test_trainer_inductor_compile_is_bit_identical(tmp_path):
    check(HF, dropping, {"torch_compile": True}, tmp_path)


def test_modules_frozen_in_evaluation_mode_stay_so(tmp_path):
    run = TrainingRun(
        "loop", tmp_path, GEOM, after_update=lambda step, model: step == 1 and model.model.layers[0].eval()
    ).run_training()
    assert [layer.self_attn.training for layer in run.model.model.layers] == [False, True]


def test_trl_sft_trainer_is_bit_identical(tmp_path):
    datasets, trl = map(pytest.importorskip, ("datasets", "trl"))

    def train(callbacks):
        tokenizer = copy.deepcopy(build_small_tokenizer())
        tokenizer.eos_token = "<s>"
        data = datasets.Dataset.from_dict(
            {"input_ids": [row["input_ids"].tolist()[i % 7 :] for i, row in enumerate(build_rows(64, 0))]}
        )
        options = {"max_steps": 4, "logging_steps": 1, "use_cpu": not torch.cuda.is_available(), "save_strategy": "no"}
        model = dropping()
        trainer = trl.SFTTrainer(
            model, trl.SFTConfig(tmp_path, **options), None, data, data, processing_class=tokenizer, callbacks=callbacks
        )
        trainer.train()
        return model, [entry for entry in trainer.state.log_history if "loss" in entry]

    bare, fixed = GeomCallback(), GeomCallback(**GEOM)
    (model, logs), (plain, plain_logs) = train([bare, fixed]), train([])
    assert logs == plain_logs and len(logs) == 4
    assert all(map(torch.equal, model.parameters(), plain.parameters()))
    assert get_steps(bare) == [0, 1, 2, 3, 4]
    assert_measured(fixed.history[-1], model)
