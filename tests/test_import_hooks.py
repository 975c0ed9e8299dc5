"""When hooks are installed, and what happens if a library's API differs from the expected one."""

import pickle
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model

from hf_rope_ext.utils import patching
from tests import tiny

# Each case runs in a forked child: it must start with inactive hooks, and importing Transformers is slow.
LAZY_ACTIVATION_SCRIPT = """
import os, pickle, sys, traceback
import hf_rope_ext, peft, pytest, torch
from hf_rope_ext.utils import patching
from transformers import AutoModelForCausalLM as Auto, GenerationMixin, Trainer
from transformers.generation.continuous_batching import ContinuousMixin
from tests import tiny
from tests.training.runs import create_trainer
torch.set_num_threads(1)
directory, upstream = sys.argv[1], tiny.checkpoint("llama")
expected = torch.load(f"{directory}/logits.pt")

def count_hooks():
    per_family_handlers = "assign_field", "_check_rotary_config"
    return sum(hook.handler.__name__ not in per_family_handlers for hook in patching.installed_hooks)

def test_upstream_use_activates_no_hooks():
    model = peft.get_peft_model(Auto.from_pretrained(upstream), peft.LoraConfig())
    create_trainer(model, f"{directory}/run", max_steps=1, save_strategy="steps", save_steps=1).train()
    model.load_adapter(f"{directory}/run/checkpoint-1", "other")
    model.generate(tiny.tokens(), max_new_tokens=1)
    assert not patching.is_active and count_hooks() <= 15 and "hf_rope_ext.ops" not in sys.modules
    tiny.load("llama", tiny.JORDAN)
    assert patching.is_active and count_hooks() <= 39  # and one for TRL

def test_adapter_activates_hooks():
    model = Auto.from_pretrained(upstream)
    model.load_adapter(f"{directory}/adapter")
    assert torch.equal(tiny.logits(model), expected)

def test_adapter_conflict_with_upstream_adapter_raises():
    model = peft.get_peft_model(Auto.from_pretrained(upstream), peft.LoraConfig())
    with pytest.raises(ValueError, match="conflict"):
        model.load_adapter(f"{directory}/adapter", "default")

def test_unpickling_activates_hooks():
    assert torch.allclose(tiny.logits(pickle.load(open(f"{directory}/model.pkl", "rb"))), expected, atol=1e-4)

def test_learned_tensors_under_upstream_config_raise():
    with pytest.raises(ValueError, match="γ and η"):
        Auto.from_pretrained(f"{directory}/model", config=tiny.config("llama"))

def test_resume_with_upstream_model_raises():
    with pytest.raises(ValueError, match="Resume with the same"):
        create_trainer(Auto.from_pretrained(upstream), directory).train(resume_from_checkpoint=f"{directory}/model")

def test_in_place_config_edit_raises():
    model = Auto.from_pretrained(upstream)
    tiny.logits(model)
    model.config.rope_parameters["rope_type"] = "jordan"
    with pytest.raises(ValueError, match="edited after loading"):
        tiny.logits(model)
    with pytest.raises(ValueError, match="edited after loading"):
        model.generate(tiny.tokens(), max_new_tokens=1)
    with pytest.raises(ValueError, match="edited after loading"):
        model.save_pretrained(f"{directory}/edited")

def test_config_assignment_raises_in_next_forward():
    model = Auto.from_pretrained(upstream)
    model.config.rope_scaling = tiny.YARN
    with pytest.raises(ValueError, match="edited after loading"):
        tiny.logits(model)

def test_renamed_method_fails_only_plugin_types():
    del ContinuousMixin.init_continuous_batching
    for use in lambda: tiny.load("llama", tiny.YARN), lambda: hf_rope_ext.apply(tiny.load("llama"), tiny.YARN):
        with pytest.raises(RuntimeError, match=r"hf-rope-ext.*transformers 5\\.\\d+.*init_continuous_batching"):
            use()
    create_trainer(tiny.load("llama"), directory, max_steps=1).train()

def test_renamed_argument_fails_plugin_types():
    GenerationMixin._prefill = lambda self, input_ids, config, model_kwargs: None
    with pytest.raises(RuntimeError, match="takes no generation_config"):
        tiny.load("llama", tiny.YARN)

failed = []
for case in [value for name, value in list(globals().items()) if name.startswith("test_")]:
    if not os.fork():
        try:
            case()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    failed += [case.__name__] * bool(os.wait()[1])
    print("ran", case.__name__, flush=True)
assert not failed, failed
"""


def run_script(script, *arguments):
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="requires os.fork")
def test_hooks_are_inactive_until_a_plugin_type_is_used(tmp_path):
    model = tiny.tune(get_peft_model(tiny.load("llama", tiny.JORDAN), LoraConfig(task_type="CAUSAL_LM")))
    model.save_pretrained(tmp_path / "adapter")
    torch.save(tiny.logits(model), tmp_path / "logits.pt")
    model = model.merge_and_unload()
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "model/trainer_state.json").write_text("{}")
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(model))
    assert run_script(LAZY_ACTIVATION_SCRIPT, tmp_path).count("ran ") == 10


INCOMPATIBLE_LIBRARY_SCRIPT = """
import pytest, sys
from transformers import Trainer
del Trainer._load_from_checkpoint
import hf_rope_ext
from tests import tiny
from tests.training.runs import create_trainer
create_trainer(tiny.load("llama"), sys.argv[1], max_steps=1).train()
with pytest.raises(RuntimeError, match="hf-rope-ext.*_load_from_checkpoint"):
    tiny.load("llama", tiny.YARN)
"""


def test_incompatible_library_still_runs_upstream_models(tmp_path):
    run_script(INCOMPATIBLE_LIBRARY_SCRIPT, tmp_path)


def test_handler_receives_declared_arguments_and_forwards_the_rest():
    class Library:
        def method(self, first, second=2, *more, later=3, **others):
            return first, second, more, later, others

    def handler(call, _, one, /, second):
        return call(second=one + second)

    patching.install_hooks(lambda: [patching.Hook(Library, Library.method, handler)])
    patching.installed_hooks.pop()
    assert Library().method(1) == Library().method(first=1) == (1, 3, (), 3, {})
    assert Library().method(1, 5, 6, later=7, new=8) == (1, 6, (6,), 7, {"new": 8})
