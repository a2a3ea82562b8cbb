"""How far quantization moves the mean dimension, and how much of that is our own arithmetic.

python -m benchmarks.quantized MODEL METHOD...      methods: nf4 int8 gptq awq
"""

import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from benchmarks.common import load_long_speeches, record
from geomcallback import measure
from tests import reference
from tests.models import load_pretrained, load_speech

AWQ_BASE = "HuggingFaceTB/SmolLM2-135M"
DOCUMENT_COUNT, DOCUMENT_LENGTH = 8, 1024


def quantize(name, method, directory, layers=None):
    """Make a 4-bit checkpoint with gptqmodel, from the first `layers` layers."""
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from gptqmodel.quantization import FORMAT, METHOD

    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = torch.tensor(tokenizer.encode(load_speech("1981-Carter-1"))[:2048]).view(8, -1)
    awq_options = {"quant_method": METHOD.AWQ, "format": FORMAT.GEMM, "sym": False} if method == "awq" else {}
    with tempfile.TemporaryDirectory() as base:
        load_truncated_model(name, layers).half().save_pretrained(base)
        tokenizer.save_pretrained(base)
        config = QuantizeConfig(bits=4, group_size=64, offload_to_disk=False, **awq_options)
        model = GPTQModel.load(base, config, device="cpu")
        model.quantize(
            [{"input_ids": row.tolist(), "attention_mask": [1] * len(row)} for row in ids],
            backend=BACKEND.AWQ_TORCH if awq_options else BACKEND.AUTO,
        )
        model.save(str(directory))


def load_truncated_model(name, layers):
    options = {"num_hidden_layers": layers} if layers else {}
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)


def load_quantized(directory):
    return AutoModelForCausalLM.from_pretrained(directory, device_map="cpu")


def build_quantized_model(name, method):
    if method in ("nf4", "int8"):
        options = {"load_in_8bit": True} if method == "int8" else {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
        config = BitsAndBytesConfig(**options)
        return AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, device_map="cpu", quantization_config=config
        )
    with tempfile.TemporaryDirectory() as directory:
        quantize(name, method, directory)
        return load_quantized(directory)


def compare_methods(name, methods):
    original, tokenizer = load_pretrained(name)
    texts = [tokenizer.encode(text[:12_000])[:DOCUMENT_LENGTH] for text in load_long_speeches(DOCUMENT_COUNT)]
    before = measure(original, texts, tokenizer, context=DOCUMENT_LENGTH)
    for method in methods:
        model = build_quantized_model(name, method)
        after = measure(model, texts, tokenizer, context=DOCUMENT_LENGTH)
        changes = torch.tensor(
            [b.corr_dim - a.corr_dim for a, b in zip(before.documents, after.documents, strict=True)]
        )
        measured_dimension = after.documents[0].corr_dim
        # In training mode these libraries dequantize and multiply in float32. The models have no dropout.
        dequantized = (torch.nn.Module.float(model) if method in ("gptq", "awq") else model).train()
        reference_dimension = reference.measure(
            lambda ids, model=dequantized: model(ids).logits, texts[0], DOCUMENT_LENGTH
        ).dimension
        record(
            "quantized", f"{name}, {method}", full=before.corr_dim, change=after.corr_dim / before.corr_dim - 1,
            stderr=changes.std().item() / DOCUMENT_COUNT**0.5 / before.corr_dim,
            perplexity_change=after.perplexity / before.perplexity - 1,
            our_arithmetic=float(measured_dimension / reference_dimension - 1),
        )  # fmt: skip


if __name__ == "__main__":
    compare_methods(sys.argv[1], sys.argv[2:])
