"""Whole models, as the training stacks of an NPU run them. The device idles: these tests count launches and bytes."""

import pytest
import torch
import torch_npu
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3Config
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


def training_step(config, tokens, mask):
    """With no ready mask, the model would branch on a value that the device has not computed."""
    with torch.device("npu:0"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ids = torch.randint(config.vocab_size, (1, tokens)).npu()

    def step():
        model(ids, mask, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    return step


def test_qwen3_with_the_vendors_ops_takes_far_fewer_launches(cann, vendors_ops):
    sizes = {"hidden_size": 256, "intermediate_size": 704, "vocab_size": 1008, "head_dim": 64}
    config = Qwen3Config(num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=2, **sizes)
    step = training_step(config, 136, {"full_attention": None})

    def launches(run):
        before = cann.launches()
        run()
        return cann.launches() - before

    kept = launches(npufuse.fusion(min_numel=0, recompute=False)(step))
    assert kept <= 0.65 * launches(step)
    assert launches(npufuse.fusion(min_numel=0)(step)) <= kept + 5  # About one in each layer recomputes.


def test_a_llama_step_peaks_far_below_eager():
    sizes = {"hidden_size": 2048, "intermediate_size": 5504, "vocab_size": 1008, "num_attention_heads": 16}
    mask = torch.empty(1, 1, 8200, 8200, dtype=torch.bool, device="npu")
    step = training_step(LlamaConfig(num_hidden_layers=4, **sizes), 8200, mask)

    def peak(run):
        for _ in range(5):
            torch.npu.reset_peak_memory_stats()
            before = torch.npu.memory_allocated()
            run()
        return torch.npu.max_memory_allocated() - before

    eager, kept, recomputed = peak(step), peak(npufuse.fusion(recompute=False)(step)), peak(npufuse.fusion(step))
    assert recomputed < 0.65 * min(eager, kept)
