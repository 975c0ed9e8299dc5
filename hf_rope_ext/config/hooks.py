"""Hooks on the construction, loading and saving of configs. All settings go through `update_config`."""

from collections.abc import Iterator

from hf_rope_ext.config.construction import construct_config, load_from_dict
from hf_rope_ext.config.files import read_config_file, save_config
from hf_rope_ext.utils.patching import Hook


def get_hooks() -> Iterator[Hook]:
    from transformers.configuration_utils import PreTrainedConfig

    yield Hook(PreTrainedConfig, PreTrainedConfig.__post_init__, construct_config)
    yield Hook(PreTrainedConfig, PreTrainedConfig.from_dict, load_from_dict)
    yield Hook(PreTrainedConfig, PreTrainedConfig._dict_from_json_file, read_config_file)
    yield Hook(PreTrainedConfig, PreTrainedConfig.save_pretrained, save_config)
