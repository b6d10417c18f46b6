"""Whole models, as the training stacks of an NPU run them. The device idles: these tests count launches and bytes."""

import pytest
import torch
import torch_npu
from transformers import AutoModelForCausalLM, Qwen3Config
from transformers.models.qwen3 import modeling_qwen3

import npufuse

pytestmark = pytest.mark.usefixtures("idle_device")


@pytest.fixture
def vendors_ops(monkeypatch):
    """What verl and LLaMA-Factory swap in."""

    def norm(self, x):
        return torch_npu.npu_rms_norm(x, self.weight, self.variance_epsilon)[0]

    def mlp(self, x):
        return self.down_proj(torch_npu.npu_swiglu(torch.cat((self.gate_proj(x), self.up_proj(x)), -1)))

    def rotate(query, key, cos, sin):
        return [torch_npu.npu_rotary_mul(x, cos[:, None], sin[:, None]) for x in (query, key)]

    monkeypatch.setattr(modeling_qwen3.Qwen3RMSNorm, "forward", norm)
    monkeypatch.setattr(modeling_qwen3.Qwen3MLP, "forward", mlp)
    monkeypatch.setattr(modeling_qwen3, "apply_rotary_pos_emb", rotate)


def training_step(config, tokens):
    with torch.device("npu:0"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ids = torch.randint(config.vocab_size, (1, tokens)).npu()

    def step():
        # With no mask given, the model would branch on a value that the device has not computed.
        model(ids, {"full_attention": None}, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    return step


def test_qwen3_with_the_vendors_ops_takes_far_fewer_launches(cann, vendors_ops):
    sizes = {"hidden_size": 256, "intermediate_size": 704, "vocab_size": 1008, "head_dim": 64}
    config = Qwen3Config(num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=2, **sizes)
    step = training_step(config, 136)
    counts = [cann.launches()]
    for run in (step, npufuse.fusion(min_numel=0)(step)):
        run()
        counts.append(cann.launches())
    assert counts[2] - counts[1] <= 0.65 * (counts[1] - counts[0])
