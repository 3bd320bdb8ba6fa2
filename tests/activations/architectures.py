"""Tiny versions of Hugging Face architectures, and the comparison with their unwrapped selves.

``python -m tests.activations.architectures`` tries every architecture that can be shrunk.
"""

import contextlib
import copy
import warnings
from collections import Counter

import torch
import transformers
from transformers.models.auto import modeling_auto

from lightning_efficient import checkpoint_modules

TASKS = {
    "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "MaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "Seq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "ImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "CTC": modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
}

_SIZES = {
    32: "hidden_size d_model n_embd embedding_size emb_dim dim intermediate_size ffn_dim d_ff "
    "encoder_ffn_dim decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size "
    "image_size word_embed_proj_dim hidden_dim attention_hidden_size",
    64: "vocab_size vocab_size_per_layer_input",
    16: "head_dim d_kv kv_lora_rank q_lora_rank v_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim patch_size",
    4: "num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers n_head n_heads "
    "num_decoder_layers num_attention_heads num_heads num_key_value_heads num_experts_per_tok "
    "encoder_attention_heads decoder_attention_heads",
    1: "pad_token_id bos_token_id eos_token_id decoder_start_token_id n_group topk_group "
    "first_k_dense_replace",
}
_TINY = {name: size for size, names in _SIZES.items() for name in names.split()}
_LISTS = {"hidden_sizes": 16, "conv_dim": 16, "depths": 2}


def make_model(task, family, vocabulary=64):
    """A model of a few thousand parameters, in training mode, with its default dropout."""
    default = transformers.AutoConfig.for_model(family)
    found = default.to_dict()
    settings = {name: size for name, size in _TINY.items() if type(found.get(name)) is int}
    settings |= {name: vocabulary for name in settings if name.startswith("vocab_size")}
    if "qk_rope_head_dim" in settings:  # latent attention derives it
        settings.pop("head_dim", None)
    for name, size in _LISTS.items():
        if isinstance(found.get(name), list | tuple):
            settings[name] = [size] * len(found[name])
    config = type(default)(**settings)
    auto = getattr(transformers, f"AutoModelFor{task}")
    with torch.device("meta"):
        if auto.from_config(copy.deepcopy(config)).num_parameters() > 5_000_000:
            raise ValueError(f"{family} is still large")
    return auto.from_config(config).train()


def train(model, task, steps=2):
    """The gradients and the state after some steps on padded batches."""
    transformers.set_seed(0)
    for _ in range(steps):
        tokens = torch.randint(2, 32, (2, 12))
        if task == "ImageClassification":
            batch = {"pixel_values": torch.randn(2, 3, 32, 32), "labels": tokens[:, 0] % 2}
        elif task == "CTC":
            batch = {"input_values": torch.randn(2, 8000), "labels": tokens[:, :3]}
        else:
            mask = torch.arange(12) < torch.tensor([[12], [9]])
            batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens}
        model(**batch).loss.backward()
    return [parameter.grad for parameter in model.parameters()], model.state_dict()


def assert_exact_and_verified(model, task, expected):
    checkpoint_modules(model)
    torch.testing.assert_close(train(model, task), expected, rtol=0, atol=0, equal_nan=True)


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    outcomes = Counter()
    for task, family in ((task, family) for task, names in TASKS.items() for family in names):
        expected = None
        with contextlib.suppress(Exception):
            model = make_model(task, family)
            expected = train(copy.deepcopy(model), task)
        outcome = "cannot be shrunk"
        if expected is not None:
            try:
                assert_exact_and_verified(model, task, expected)
                outcome = "exact"
            except Exception as error:
                outcome = "no blocks" if "no repeated blocks" in str(error) else "failed"
                print(task, family, repr(error)[:300], flush=True)
        outcomes[outcome] += 1
    print(dict(outcomes))


if __name__ == "__main__":
    main()
