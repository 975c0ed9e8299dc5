"""The worker script of test_distributed: `ranks MODE CHECKPOINT OUTPUT_DIRECTORY`."""

import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import torch
from accelerate import DistributedType, ParallelismConfig, PartialState
from accelerate.state import AcceleratorState
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, TrainerCallback

import hf_rope_ext
from tests import tiny
from tests.training.runs import create_trainer, get_log_history

ROPE = tiny.STABILIZED | {"alibi": True}


def launch(options, *arguments, rank_count=2, module="tests.training.ranks"):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    rendezvous_options = [
        "--num_processes",
        str(rank_count),
        "--main_process_ip",
        "127.0.0.1",
        "--main_process_port",
        str(port),
    ]
    command = [sys.executable, "-m", "accelerate.commands.launch", *options, *rendezvous_options, "-m", module]
    cpu_environment = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    loopback_environment = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    subprocess.run(
        [*command, *arguments], check=True, timeout=300, env=os.environ | cpu_environment | loopback_environment
    )


def gather_gradients(model):
    grads = (parameter.grad for parameter in hf_rope_ext.jordan_parameters(model))
    return torch.stack([grad.full_tensor() if hasattr(grad, "full_tensor") else grad.clone() for grad in grads])


def train(checkpoint, output_directory, rank_count, lora=False, sharded=False, **load_options):
    """Run two SGD steps, so that any gradient error appears in the saved weights."""
    step_gradients = []

    class GradientRecorder(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            step_gradients.append(gather_gradients(model))

    model = AutoModelForCausalLM.from_pretrained(checkpoint, rope_scaling=ROPE, **load_options)
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")) if lora else model
    options = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.02 if lora else 0.002, "max_grad_norm": 0.0}
    run = create_trainer(model, output_directory, per_device_train_batch_size=16 // rank_count, **options)
    run.add_callback(GradientRecorder())
    run.train()
    assert any(hasattr(parameter, "full_tensor") for parameter in model.parameters()) == sharded
    if load_options:  # Trainer 5.17 saves from one rank, and tensor-parallel weights need them all
        model.save_pretrained(output_directory)
    else:
        run.save_model()
    if run.is_world_process_zero():
        torch.save(
            {"loss": torch.tensor(get_log_history(run)), "gradients": torch.stack(step_gradients)},
            Path(output_directory, "results.pt"),
        )


def allow_fsdp_on_the_cpu():
    """Bypass accelerate's restriction of FSDP to accelerators; torch's FSDP also runs on gloo."""
    original = AcceleratorState.__init__

    def patched_init(state, *args, fsdp_plugin=None, **kwargs):
        original(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = patched_init


if __name__ == "__main__":
    mode, checkpoint, output_directory = sys.argv[1:]
    if mode == "tp":
        from transformers.distributed import DistributedConfig

        ParallelismConfig._validate_accelerator = lambda *_: None  # this also requires accelerators
        train(checkpoint, f"{output_directory}/full", 1, sharded=True, distributed_config=DistributedConfig(tp_size=2))
    elif mode == "example":
        allow_fsdp_on_the_cpu()
        sys.path.insert(0, "examples")
        runpy.run_path("examples/sharded.py")["main"](checkpoint, out=output_directory, steps=2, length=32)
    else:
        allow_fsdp_on_the_cpu()
        PartialState(cpu=True)
        train(checkpoint, f"{output_directory}/full", 2, sharded=mode == "fsdp")
        train(checkpoint, f"{output_directory}/lora", 2, lora=True, sharded=mode == "fsdp")
    torch.distributed.destroy_process_group()
