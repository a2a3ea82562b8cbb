"""Models quantized by the real libraries."""

import json
import subprocess
import sys

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from geomcallback import measure
from tests import reference
from tests.models import PYTHIA, build_tiny_model, load_speech
from tests.system.test_single_process import HF, check

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def load(name, dtype=torch.float32, **options):
    return AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, device_map=DEVICE, quantization_config=BitsAndBytesConfig(**options)
    )


def assert_matches_brute_force(model, exact, name=PYTHIA, route="factored"):
    ids = AutoTokenizer.from_pretrained(name).encode(load_speech()[:9000])[:768]
    result = measure(model, [ids], context=768)
    exact.train()  # bitsandbytes may repack its weights to bf16 otherwise; these models have no dropout
    expected = reference.measure(lambda x: exact(x.to(exact.device)).logits.cpu(), ids, 768)
    assert result.corr_dim == pytest.approx(expected.dimension, rel=0.005)
    assert result.route == route


@pytest.mark.parametrize(
    ("options", "route"),
    [(NF4, "factored"), ({"load_in_8bit": True}, "factored"), (NF4 | {"llm_int8_skip_modules": []}, "streamed")],
    ids=["nf4", "int8", "quantized head"],
)
def test_bitsandbytes(options, route):
    model = load(PYTHIA, **options)
    assert_matches_brute_force(model, model, route=route)


def test_bf16_compute_dtype_adds_no_noise():
    model = load(PYTHIA, **NF4, bnb_4bit_compute_dtype=torch.bfloat16)
    assert_matches_brute_force(model, load(PYTHIA, **NF4))


@pytest.mark.parametrize("options", [NF4 | {"bnb_4bit_compute_dtype": torch.bfloat16}, {"load_in_8bit": True}])
def test_qlora_training_is_bit_identical(tmp_path, options):
    build_tiny_model(hidden_size=64, intermediate_size=128, attention_bias=True).save_pretrained(tmp_path / "model")

    def make():
        model = peft.prepare_model_for_kbit_training(load(tmp_path / "model", **options))
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = True  # where evaluation mode would repack the weights
        torch.manual_seed(0)
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1, task_type="CAUSAL_LM")
        )

    history = check(HF, make, {}, tmp_path).callback.history
    assert history[-1].perplexity < history[0].perplexity


@pytest.mark.gptq
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_gptq_and_awq_checkpoints(method, tmp_path):
    from benchmarks.quantized import AWQ_BASE, load_quantized, quantize

    name = PYTHIA if method == "gptq" else AWQ_BASE
    quantize(name, method, tmp_path, layers=2 if method == "awq" else None)
    model = load_quantized(tmp_path)
    assert_matches_brute_force(model, torch.nn.Module.float(load_quantized(tmp_path)), name)
    ids = torch.tensor([[5, 6, 7]])
    assert torch.equal(model(ids).logits, load_quantized(tmp_path)(ids).logits)
    command = [sys.executable, "-m", "geomcallback", "measure", tmp_path, "--tokens=256", "--json"]
    printed = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert printed["corr_dim"] > 1
