"""Real models agree with eager. Those marked slow download their weights and take minutes: `pytest -m slow`."""

import contextlib

import pytest
import torch
import transformers

import npufuse
from npufuse import Refusal


def train(load, batch, block, steps=3):
    """Returns the losses, and the last step's report."""
    torch.manual_seed(0)
    model, losses = load().train(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(steps):
        with block as report:
            loss = model(**batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses, report


def assert_trains_as_eager(load, batch, steps=3, **options):
    expected, _ = train(load, batch, contextlib.nullcontext(), steps)
    losses, report = train(load, batch, npufuse.fusion(**options), steps)
    assert losses == pytest.approx(expected, rel=1e-3) and losses[-1] != losses[0]
    assert report.ops_fused >= 2 * report.launches > 0
    assert Refusal.BUILD_FAILED not in {reason for _, reason in report.fallbacks}
    return report


def text(*shape, vocabulary=1000):
    tokens = torch.randint(1, vocabulary, shape)
    return {"input_ids": tokens, "labels": tokens}


def pretrained(kind, name):
    return lambda: getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)


def test_pretrained_distilgpt2_trains_with_dropout_and_clipping():
    assert_trains_as_eager(pretrained("AutoModelForCausalLM", "distilbert/distilgpt2"), text(1, 96))


def test_a_two_layer_llama_trains_on_the_simulator():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=2, **sizes)
    batch = text(2, 12, vocabulary=100)
    assert_trains_as_eager(lambda: transformers.LlamaForCausalLM(config), batch, backend="ascend-sim")


@pytest.mark.slow
def test_a_smollm2_step_takes_at_most_1700_launches():
    load = pretrained("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M")
    report = assert_trains_as_eager(load, text(2, 128), steps=2, min_numel=0)
    refused = sum(count for (_, reason), count in report.fallbacks.items() if reason is not Refusal.UNSUPPORTED_OP)
    assert report.launches + refused <= 1700  # The step counters are among them.


def pictures(memory_format):
    return {"pixel_values": torch.randn(2, 3, 224, 224).to(memory_format=memory_format), "labels": torch.tensor([3, 7])}


def resnet(memory_format):
    load = pretrained("AutoModelForImageClassification", "microsoft/resnet-50")
    return lambda: load().to(memory_format=memory_format), lambda: pictures(memory_format)


MODELS = {
    "distilgpt2": (pretrained("AutoModelForCausalLM", "distilbert/distilgpt2"), lambda: text(2, 128)),
    "t5-small": (pretrained("AutoModelForSeq2SeqLM", "google-t5/t5-small"), lambda: text(2, 128)),
    "resnet-50": resnet(torch.contiguous_format),
    "resnet-50-channels-last": resnet(torch.channels_last),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_training(name):
    load, batch = MODELS[name]
    assert_trains_as_eager(load, batch(), steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", MODELS)
def test_inference(name, mode):
    model, batch = (make() for make in MODELS[name])
    with mode():
        expected = model.eval()(**batch).logits
        with npufuse.fusion() as report:
            logits = model(**batch).logits
    assert (logits - expected).norm() / expected.norm() < 1e-5 and logits.stride() == expected.stride()
    assert report.ops_fused >= 2 * report.launches > 0
