"""Hugging Face models fill a key-value cache even in training, unless told not to."""

import copy
import gc
import weakref

import pytest
import torch

from benchmarks.activation_referee import peak_bytes
from lightning_efficient import ActivationCheckpointing, checkpoint_modules
from tests.activations.models import CHOICES, Task, assert_exact, assert_trains_the_same

transformers = pytest.importorskip("transformers")

TOKENS = torch.randint(1, 32, (2, 6), generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])


def make_model(family, attention="eager", depth=2, width=16):
    common = {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    if family == "t5":
        config = transformers.T5Config(
            d_model=width, d_kv=8, d_ff=16, num_layers=depth, num_heads=2, **common
        )
        config.decoder_start_token_id = 0
        return transformers.T5ForConditionalGeneration(config)
    if family == "gpt2":
        config = transformers.GPT2Config(n_embd=width, n_layer=depth, n_head=2, **common)
    else:
        config = transformers.LlamaConfig(
            hidden_size=width,
            intermediate_size=2 * width,
            num_hidden_layers=depth,
            num_attention_heads=2,
            **common,
        )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def padded_step(model):
    output = model(input_ids=TOKENS, attention_mask=MASK, labels=TOKENS)
    output.loss.backward()
    return output.loss, output.past_key_values.get_seq_length()


@pytest.mark.sweep
@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "kind", [("gpt2", "eager"), ("gpt2", "sdpa"), ("llama", "eager"), ("llama", "sdpa"), ("t5",)]
)
def test_padded_batches_with_the_default_cache(kind, training, choice):
    assert_exact(make_model(*kind).train(training), padded_step, choice)


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_cache_that_already_holds_a_prefix(family):
    def run(model, tokens, **cache):
        if family == "t5":
            return model(TOKENS, decoder_input_ids=tokens, **cache)
        return model(tokens, **cache)

    def step(model):
        cache = run(model, TOKENS[:, :3]).past_key_values
        run(model, TOKENS[:, 3:], past_key_values=cache).logits.square().sum().backward()

    assert_exact(make_model(family), step)


def test_the_decoder_layers_are_the_blocks():
    names = [*checkpoint_modules(make_model("t5")).forwards]
    assert names == [f"{half}.block.{index}" for half in ("encoder", "decoder") for index in (0, 1)]


def test_generation_afterwards_still_uses_its_cache():
    model, lengths = make_model("gpt2").eval(), []
    wrapped = assert_exact(model, padded_step)
    wrapped.transformer.h[0].register_forward_hook(
        lambda _, args, __: lengths.append(args[0].size(1))
    )
    settings = {"attention_mask": MASK[:1], "min_new_tokens": 3, "max_new_tokens": 3}
    assert wrapped.generate(TOKENS[:1], **settings).equal(model.generate(TOKENS[:1], **settings))
    assert lengths == [6, 1, 1]


def test_the_blocks_do_not_keep_the_cache_alive():
    model = make_model("llama", "sdpa", depth=3)
    checkpoint_modules(model)
    tokens = torch.randint(32, (2, 600))
    output = model(tokens, labels=tokens)
    loss, keys = output.loss, weakref.ref(output.past_key_values.layers[0].keys.untyped_storage())
    del output
    gc.collect()
    assert keys() is None
    loss.backward()


@pytest.mark.parametrize(
    ("task", "family"),
    [
        *(("CausalLM", name) for name in ("gemma3_text", "mixtral", "deepseek_v3", "mamba", "opt")),
        ("MaskedLM", "deberta-v2"),
        ("Seq2SeqLM", "bart"),
        ("ImageClassification", "resnet"),
        ("ImageClassification", "vit"),
        ("CTC", "wav2vec2"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_architectures_are_exact_and_raise_no_false_alarm(task, family):
    from tests.activations import architectures

    model = architectures.make_model(task, family)
    expected = architectures.train(copy.deepcopy(model), task)
    architectures.assert_exact_and_verified(model, task, expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_.*` is deprecated")
def test_a_models_own_checkpointing_is_reported_and_can_be_turned_off(reentrant):
    def step(model):
        model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()

    model = make_model("llama").train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with pytest.warns(UserWarning, match=r"LlamaDecoderLayer.*gradient_checkpointing_disable"):
        assert_exact(copy.deepcopy(model), step)
    model.gradient_checkpointing_disable()
    assert_exact(model, step)


class LanguageTask(Task):
    def loss(self, batch):
        return self.net(**batch, labels=batch["input_ids"]).loss


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.filterwarnings("ignore:Found .* module.* in eval mode")
def test_a_budget_holds_with_the_default_cache(family):
    tokens = torch.randint(32, (8, 64))
    batch = transformers.BatchEncoding({"input_ids": tokens, "attention_mask": tokens > 3})
    task = LanguageTask(make_model(family, depth=4, width=48).eval())
    unwrapped = peak_bytes(lambda: copy.deepcopy(task).loss(batch).backward())
    callback = ActivationCheckpointing(memory_budget="60%")
    task = assert_trains_the_same(task, [batch], callback)
    callback.plan.apply(checkpoint_modules(task).forwards)
    task.zero_grad()
    assert peak_bytes(lambda: task.loss(batch).backward()) <= 1.03 * callback.plan.budget
    assert callback.plan.budget <= 0.6 * unwrapped
