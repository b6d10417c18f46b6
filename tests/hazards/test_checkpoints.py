"""Saving and resuming leave training as fused as it was, also when one block holds the whole script."""

import contextlib
import copy
import gc
import pickle

import pytest
import torch
from hazards.harness import SIZE, as_eager, block, sample
from torch import nn

from npufuse import Refusal

SAVE_LEAVES_GARBAGE = torch.__version__ < "2.13"  # A reference cycle that holds the storages.
WHERE = pytest.mark.parametrize("where", [contextlib.nullcontext, block], ids=["outside", "inside"])


def start():
    torch.manual_seed(0)
    model = nn.Linear(SIZE, 2)
    return model, torch.optim.AdamW(model.parameters())


def step(optimizer, where=block):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.ones_like(parameter)
    with where() as report:
        optimizer.step()
    return report and (report.launches, report.ops_fused, report.ops_eager)


def keep_going(save):
    def interlude(model, optimizer, path):
        save(model, optimizer, path)
        return model, optimizer

    return interlude


def resume(model, optimizer, path, mmap):
    torch.save([model.state_dict(), optimizer.state_dict()], path)
    weights, state = torch.load(path, mmap=mmap)
    model = start()[0]
    model.load_state_dict(weights, assign=True)
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.load_state_dict(state)
    return model, optimizer


def save_distributed(model, optimizer, path):
    from torch.distributed import checkpoint

    checkpoint.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint_id=path)


def unpickle_whole(model, optimizer, path):
    torch.save((model, optimizer), path)
    return torch.load(path, weights_only=False)


INTERLUDES = {
    "torch.save": keep_going(lambda m, o, path: torch.save([m.state_dict(), o.state_dict()], path)),
    "safetensors": keep_going(lambda m, o, path: pytest.importorskip("safetensors.torch").save_model(m, path)),
    "distributed checkpoint": keep_going(save_distributed),
    "numpy": keep_going(lambda m, o, path: [p.detach().numpy().tofile(path) for p in m.parameters()]),
    "deepcopy": lambda m, o, path: copy.deepcopy((m, o)),
    "pickle": lambda m, o, path: pickle.loads(pickle.dumps(o.param_groups)) and (m, o),
    "whole objects": unpickle_whole,
    "resume": lambda *arguments: resume(*arguments, mmap=False),
    "resume mapped": lambda *arguments: resume(*arguments, mmap=True),
}


@WHERE
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("interlude", INTERLUDES.values(), ids=INTERLUDES)
def test_optimizer_step_is_as_fused_as_before(tmp_path, where, interlude):
    expected, optimizer = start()
    for _ in range(3):
        step(optimizer, contextlib.nullcontext)
    model, optimizer = start()
    with where():
        step(optimizer)
        before = step(optimizer)
        model, optimizer = interlude(model, optimizer, tmp_path / "checkpoint")
        if SAVE_LEAVES_GARBAGE:
            gc.collect()
        assert step(optimizer) == before
    assert before[0]
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@as_eager
def test_mapped_checkpoint_is_overwritten_with_a_function_of_itself(tmp_path):
    torch.save(sample(), path := tmp_path / "checkpoint")
    torch.save(torch.load(path, mmap=True).neg() * 2 + 1, path)
    return torch.load(path)


@pytest.mark.once
def test_trainer_saves_and_resumes_in_one_block(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    config = transformers.GPT2Config(
        n_layer=1, n_embd=16, n_head=2, n_positions=8, vocab_size=32, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "pretrained")
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (8, 8))]

    def script(folder):
        for checkpoint in (None, str(folder / "checkpoint-2")):
            model = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "pretrained")
            model.save_pretrained(folder / "copy")
            arguments = transformers.TrainingArguments(
                folder, max_steps=3, save_steps=2, per_device_train_batch_size=2, use_cpu=True, optim="adamw_torch"
            )
            transformers.Trainer(model, arguments, train_dataset=data).train(checkpoint)
        return model.state_dict()

    expected = script(tmp_path / "eager")
    # The optimizer's ops are what this is about, and the model's own would be many more kernels to compile.
    with block(only_ops="mul lerp addcmul addcdiv sqrt div") as report:
        actual = script(tmp_path / "fused")
    torch.testing.assert_close(actual, expected)
    assert report.launches
    assert SAVE_LEAVES_GARBAGE or [op for op, reason in report.fallbacks if reason is Refusal.SHARED_MEMORY] == []
