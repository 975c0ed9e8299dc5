"""DIRECTORY OUT: the logits of each model in DIRECTORY, or the error that loading it raises."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


@torch.no_grad()
def compute_logits(directory):
    vision = hasattr(AutoConfig.from_pretrained(directory), "vision_config")
    model = (AutoModelForImageTextToText if vision else AutoModelForCausalLM).from_pretrained(directory)
    ids = torch.arange(1, 41)[None]
    return model(input_ids=ids, position_ids=torch.stack([ids, 2 * ids, 3 * ids]) if vision else ids).logits.tolist()


results = {}
for directory in Path(sys.argv[1]).iterdir():
    try:
        results[directory.name] = compute_logits(directory)
    except (KeyError, ValueError) as error:
        results[directory.name] = repr(error)
Path(sys.argv[2]).write_text(json.dumps(results))
