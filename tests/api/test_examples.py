import re
import runpy
import sys
from pathlib import Path

import pytest

from npufuse.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capfd):
    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *args])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capfd.readouterr().out

    return run


def launches(text):
    return int(re.search(r"fused into ([\d,]+) launches", text)[1].replace(",", ""))


def losses(text):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", text)]


@pytest.fixture(scope="module")
def small_gpt2(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("model")
    transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(folder)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2)).save_pretrained(folder)
    return str(folder)


def test_demo(run):
    out = run("demo.py", "--steps", "2", "--batch", "2")
    assert float(re.search(r"agree to (\S+)\.\n", out)[1]) < 1e-4 and launches(out) > 0


def test_finetune(run, small_gpt2):
    out = run("finetune_gpt2.py", "--model", small_gpt2, "--steps", "2")
    assert losses(out)[1] < losses(out)[0] and launches(out) > 0


def test_trainer_has_eagers_losses(run, small_gpt2, monkeypatch, capfd):
    arguments = ["--model", small_gpt2, "--steps", "3"]
    expected = run("trainer.py", *arguments).rpartition("losses:")[2].split()
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["run", str(EXAMPLES / "trainer.py"), *arguments]) == 0
    out, report = capfd.readouterr()
    assert list(map(float, out.rpartition("losses:")[2].split())) == pytest.approx(list(map(float, expected)), rel=1e-4)
    assert len(expected) == 3 and launches(report) > 0


@pytest.fixture(scope="module")
def small_llama(small_gpt2, tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("model")
    transformers.AutoTokenizer.from_pretrained(small_gpt2).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50_257, **sizes)).save_pretrained(folder)
    return str(folder)


def test_lora(small_llama, monkeypatch, capfd):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", [])
    assert main(["run", str(EXAMPLES / "lora.py"), "--model", small_llama, "--steps", "2"]) == 0
    out, report = capfd.readouterr()
    assert losses(out)[1] < losses(out)[0] and launches(report) > 0 and "generated kernels" in report


def test_generate_steps_aside(run, small_llama):
    out = run("generate.py", "--model", small_llama, "--tokens", "24")
    assert re.search(r"Stepped aside:.*LlamaForCausalLM.forward.*Verdict", out, re.S)


def test_optimizer_only(run):
    out = run("optimizer_only.py")
    assert losses(out)[-1] < losses(out)[0] and launches(out) == 5


def test_show_ascend_c(run, capfd):
    out = run("show_ascend_c.py", " x * rsqrt(mean(x * x, -1, True) + 1e-6)", "--dtype", "BFloat16")
    assert "__global__" in out and "DataCopyPad" in out and launches(out) == 1
    with pytest.raises(SystemExit):
        run("show_ascend_c.py", "open('notes')")
    assert "`open('notes')` is not a number" in capfd.readouterr().err
