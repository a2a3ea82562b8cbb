"""Every causal architecture that Transformers can build small: the right number, or a clear refusal."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from geomcallback import NoFitError, UnsupportedModelError, measure
from tests import reference
from tests.models import VOCAB_SIZE, generate_markov_ids

DIVERSE_ARCHITECTURES = "llama gpt2 gpt_neox gemma2 cohere granite mamba mixtral bloom opt falcon phi rwkv".split()  # noqa: SIM905
SIZES = {
    32: "hidden_size n_embd d_model embed_dim word_embed_proj_dim emb_dim attention_hidden_size lru_width "
    "embedding_size input_embedding_size output_embedding_size embedding_dim",
    48: "intermediate_size n_inner ffn_dim decoder_ffn_dim encoder_ffn_dim d_ff dff d_inner moe_intermediate_size "
    "shared_expert_intermediate_size ffn_hidden_size dim_ff expert_ffn_hidden_size shared_intermediate_size "
    "intermediate_size_mlp dense_intermediate_size",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head n_heads "
    "num_heads decoder_attention_heads encoder_attention_heads attention_heads num_key_value_heads "
    "num_experts_per_tok moe_topk linear_num_key_heads linear_num_value_heads num_blocks",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads",
    16: "head_dim d_head dim_head v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim "
    "mamba_d_head mamba_d_state mamba_chunk_size chunk_size hidden_size_per_layer_input",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim",
    1: "n_group topk_group first_k_dense_replace",
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input",
    0: "pad_token_id",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()} | {"is_decoder": True}
IDS = generate_markov_ids(256)
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def shrink_config(settings):
    small = {}
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith("config"):
            small[name] = shrink_config(value) | ({"model_type": value["model_type"]} if "model_type" in value else {})
        elif name in SMALL and (isinstance(value, int) or name == "num_key_value_heads"):
            small[name] = SMALL[name]
        elif name.endswith("layer_types") and value:
            small[name] = [value[0], value[-1]]
    if "kv_lora_rank" in small:
        small.pop("head_dim", None)
    return small


def build(kind):
    config = AutoConfig.for_model(kind, **shrink_config(AutoConfig.for_model(kind).to_dict()))
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > 3e7:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).float().eval()
    if (head := model.get_output_embeddings()) is not None:
        head.weight.data *= 30  # so that soft caps bend the logits, as they do after training
    return model, reference.measure(lambda ids: model(input_ids=ids, use_cache=False).logits, IDS, 16)


@pytest.mark.parametrize("kind", DIVERSE_ARCHITECTURES)
def test_diverse_architectures_match_definition_in_float32_and_bf16(kind, device):
    model, expected = build(kind)
    result = measure(model.to(device), [IDS], context=16, stride=1)
    assert (result.corr_dim, result.perplexity) == pytest.approx((expected.dimension, expected.perplexity), rel=0.02)
    narrow = measure(model.bfloat16(), [IDS], context=16, stride=1).corr_dim
    assert narrow == pytest.approx(measure(model.float(), [IDS], context=16, stride=1).corr_dim, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_every_architecture_matches_definition_or_is_rejected(kind, device):
    try:
        model, expected = build(kind)
    except Exception as error:
        pytest.skip(f"Transformers cannot build or run it small: {type(error).__name__}")
    try:
        result = measure(model.to(device), [IDS], context=16, stride=1)
    except (UnsupportedModelError, NoFitError) as error:
        pytest.xfail(f"refused: {error}")
    assert (result.corr_dim, result.perplexity) == pytest.approx((expected.dimension, expected.perplexity), rel=0.02)
