"""Compares two gloo ranks on loopback with one process."""

import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from accelerate import Accelerator, DistributedType
from transformers import AutoModelForCausalLM

import hf_rope_ext
from tests import tiny
from tests.measures import error
from tests.training.ranks import ROPE, launch, train

FSDP2 = ["--config_file", "examples/fsdp2.yaml"]


@pytest.mark.parametrize(
    ("mode", "options"),
    [("ddp", ["--multi_gpu"]), ("fsdp", [*FSDP2, "--mixed_precision", "no"]), ("tp", ["--multi_gpu"])],
    ids=["ddp", "fsdp", "tp"],
)
def test_two_ranks_match_one_process(mode, options, tmp_path):
    checkpoint = tiny.checkpoint(tiny.HYBRID)
    launch(options, mode, checkpoint, tmp_path / "two")
    for kind in ["full"] if mode == "tp" else ["full", "lora"]:
        single_directory, distributed_directory = tmp_path / "one" / kind, tmp_path / "two" / kind
        train(checkpoint, single_directory, 1, lora=kind == "lora")
        expected, actual = torch.load(single_directory / "results.pt"), torch.load(distributed_directory / "results.pt")
        assert error(actual["loss"], expected["loss"]) < 2e-5
        assert error(actual["gradients"], expected["gradients"]) < 1e-4
        expected, actual = (
            tiny.logits(AutoModelForCausalLM.from_pretrained(directory))
            for directory in (single_directory, distributed_directory)
        )
        assert error(expected, tiny.logits(tiny.load(rope=ROPE))) > 0.01
        assert error(actual, expected) < 1e-4


def test_fsdp2_example_trains_tiny_model(tmp_path):
    shutil.copytree(tiny.checkpoint("qwen3_5"), tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    launch(FSDP2, "example", tmp_path / "base", tmp_path / "out")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model.config.rope_parameters["base_rope_type"] == "yarn-1M"
    assert all(0 < parameter.abs().max() < 1e-4 for parameter in hf_rope_ext.jordan_parameters(model))


def test_gamma_and_eta_stay_fp32_in_sharded_bf16_model():
    from torch.distributed import fsdp
    from transformers.distributed import fsdp as transformers_fsdp

    expected = tiny.logits(tiny.tune(tiny.load("llama", ROPE, dtype=torch.bfloat16)))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        for shard in fsdp.fully_shard, transformers_fsdp.fully_shard:
            model = tiny.tune(tiny.load("llama", ROPE, dtype=torch.bfloat16))
            mesh = torch.distributed.init_device_mesh("cpu", (1,))
            for module in *model.model.layers, model:
                shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))
            assert torch.equal(tiny.logits(model), expected)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("is_format_2", [False, True])
def test_distributed_checkpoint_round_trips_or_raises(is_format_2, tmp_path):
    from accelerate.utils import FullyShardedDataParallelPlugin, fsdp_utils
    from torch.distributed import checkpoint, fsdp

    def shard_model(model):
        return fsdp.fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (1,)))

    def load_sharded_model(**options):
        model = shard_model(tiny.load("llama", ROPE, **options))
        fsdp_utils.load_fsdp_model(plugin, mock.Mock(is_fsdp2=True), model, str(tmp_path))
        return model

    Accelerator(cpu=True)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        tuned = shard_model(tiny.tune(tiny.load("llama", ROPE)))
        state = {key: value for key, value in tuned.state_dict().items() if not (is_format_2 and "meaning" in key)}
        checkpoint.save({"model": state}, checkpoint_id=tmp_path / "pytorch_model_fsdp_0")
        assert torch.equal(tiny.logits(model := load_sharded_model()), tiny.logits(tuned))
        assert model.state_dict().keys() == tuned.state_dict().keys()
        if not is_format_2:
            with pytest.raises(ValueError, match='"drift_length": 64'):
                load_sharded_model(max_position_embeddings=4096)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("rope", "state", "message"),
    [
        (tiny.YARN, {"parallelism_config": SimpleNamespace(cp_size=2)}, "Pass the model to Trainer"),
        (tiny.YARN, {"parallelism_config": SimpleNamespace(sp_size=2)}, "Set cp_size instead"),
        (tiny.JORDAN, {"distributed_type": DistributedType.DEEPSPEED}, "DEEPSPEED"),
        (tiny.JORDAN, {"distributed_type": DistributedType.FSDP, "is_fsdp2": False}, "FSDP1"),
    ],
)
def test_unsupported_distributed_mode_raises(rope, state, message):
    accelerator = Accelerator(cpu=True)
    with mock.patch.multiple(Accelerator, **state), pytest.raises(ValueError, match=message):
        accelerator.prepare(tiny.load(rope=rope))
