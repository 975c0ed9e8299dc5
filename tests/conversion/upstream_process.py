"""Saves the logits of the models in a directory. Runs in a subprocess that starts without the plugin."""

import sys
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


def compute_logits(directory, **options):
    has_vision = hasattr(AutoConfig.from_pretrained(directory, **options), "vision_config")
    auto_class = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
    model, loading_info = auto_class.from_pretrained(directory, output_loading_info=True, **options)
    assert not loading_info["missing_keys"] and not loading_info["unexpected_keys"], loading_info
    if (directory / "adapter").exists():
        model = AutoPeftModelForCausalLM.from_pretrained(directory / "adapter")
    return model(**load_file(directory.parent / f"{directory.name}.inputs")).logits, model


def main(root):
    results = {directory.name: compute_logits(directory)[0] for directory in root.glob("exported-*/")}
    try:
        compute_logits(root / "remote")
    except KeyError as error:
        print("Without trust_remote_code:", error)
    assert "hf_rope_ext" not in sys.modules
    results["remote"], model = compute_logits(root / "remote", trust_remote_code=True)
    model.save_pretrained(root / "remote-again")
    save_file(results, root / "logits")


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
