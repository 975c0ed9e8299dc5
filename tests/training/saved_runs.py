"""The training script that wrote the runs in tests/format1 and tests/format2.

Run it in either directory with the run names as arguments, and with the commit named in that directory's write.py on
PYTHONPATH. It keeps each run's middle checkpoint and the losses of all steps.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import hf_rope_ext  # noqa: F401

RUNS = {
    "full-run": {"rope_type": "jordan", "eta": 0.05, "length_scale": 32},
    "lora-run": {"rope_type": "jordan_stabilized", "length_scale": 16},
    "yarn-run": {"rope_type": "yarn-1M"},
    "dual_chunk-run": {"rope_type": "dual_chunk"},  # these two are not in format 1
    "dual_chunk-lora-run": {"rope_type": "dual_chunk"},
}
STEPS, SAVED_STEP = 6, 3


def create_trainer(name, output_directory):
    torch.manual_seed(0)
    samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (12, 24))]
    model = AutoModelForCausalLM.from_pretrained("base", rope_scaling=RUNS[name])
    if name.endswith("lora-run"):
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    options = {"max_steps": STEPS, "save_steps": SAVED_STEP, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    options |= {"logging_steps": 1, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    return Trainer(model, TrainingArguments(str(output_directory), **options), train_dataset=samples)


if __name__ == "__main__":
    ignored_files = shutil.ignore_patterns("README.md", "generation_config.json", "training_args.bin", "rng_state.pth")
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as output_directory:
            run = create_trainer(name, output_directory)
            run.train()
            shutil.copytree(Path(output_directory, f"checkpoint-{SAVED_STEP}"), name, ignore=ignored_files)
        losses = [entry["loss"] for entry in run.state.log_history if "loss" in entry]
        Path(name, "losses.json").write_text(json.dumps(losses) + "\n")
