"""The device runs beside the host, so what the mode costs the host is free while the device is the slower one."""

import pytest
import torch
from transformers import AutoModel, LlamaConfig

import npufuse
from npufuse.frontend.mode import parts
from npufuse.torch_private import mode_count

pytestmark = pytest.mark.usefixtures("idle_device")


def stays_on(width, inner, tokens, trains):
    """Whether the layer still has the mode on once its trial is over."""
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": width // 128}
    with torch.device("npu:0"):
        model = AutoModel.from_config(LlamaConfig(num_hidden_layers=1, vocab_size=8, **sizes), dtype=torch.bfloat16)
        x = torch.empty(1, tokens, width, dtype=torch.bfloat16, requires_grad=trains)
        angles = torch.empty(2, 1, tokens, 128, dtype=torch.bfloat16).unbind()

    modes = []
    model.layers[0].register_forward_hook(lambda *_: modes.append(mode_count()))
    if trains:
        x.register_hook(lambda _: modes.append(mode_count()))

    @npufuse.fusion
    def step():
        with torch.set_grad_enabled(trains):
            y = model.layers[0](x, position_embeddings=angles)
        if trains:
            y.backward(x.detach())
            model.zero_grad()

    for _ in range(parts.TRIAL_CALLS + 2):
        step()
    assert step.report.launches and modes[-1] == modes[-2]
    return bool(modes[-1])


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("tokens", [2048, 8192])
def test_a_layer_of_a_7b_model_fuses(tokens, trains):
    assert stays_on(4096, 11008, tokens, trains)


@pytest.mark.parametrize(("width", "inner", "tokens", "trains"), [(4096, 11008, 3, False), (384, 896, 2048, True)])
def test_a_decoding_or_thin_step_steps_aside(width, inner, tokens, trains):
    assert not stays_on(width, inner, tokens, trains)


@pytest.mark.parametrize(("disable_ops", "side", "is_on"), [((), 8200, True), ("mm", 8200, True), ("mm", 72, False)])
def test_the_vendors_products_hide_the_hosts_time(disable_ops, side, is_on):
    matrix, x = (torch.empty(shape, dtype=torch.bfloat16, device="npu") for shape in ((side, side), (8200, 8208)))
    small = torch.empty(8, device="npu")

    @npufuse.fusion(disable_ops=disable_ops)
    def step():
        return ((x * 2 + 1) * x - 3) * x, torch.mm(matrix, matrix), [small[1:] for _ in range(100)]

    for _ in range(parts.TRIAL_CALLS + 1):
        step()
    assert bool(step.report.stepped_aside) != is_on
