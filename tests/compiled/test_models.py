"""A pretrained model trains through the backend as it does in eager."""

import contextlib

import pytest
import torch
from models.test_models import pretrained, text, train

import npufuse


@pytest.mark.slow
def test_distilgpt2_trains_with_dropout_to_eagers_losses():
    load, batch = pretrained("AutoModelForCausalLM", "distilbert/distilgpt2"), text(1, 32) | {"use_cache": False}
    expected, _ = train(load, batch, contextlib.nullcontext())
    state = torch.get_rng_state()
    losses, report = train(lambda: torch.compile(load(), backend="npufuse"), batch, npufuse.fusion())
    assert losses == pytest.approx(expected, rel=1e-4) and losses[-1] != losses[0]
    assert torch.equal(torch.get_rng_state(), state)
    assert report.gemms > 50 and report.ops_fused >= 2 * report.launches > 0
