"""The attributes that all families' text decoders have, for type annotations."""

from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

    from hf_rope_ext.modeling.encoding import PositionEncoding

    class Decoder(PreTrainedModel):
        config: PreTrainedConfig
        layers: nn.ModuleList
        rotary_emb: PositionEncoding  # the family's own module until a plugin type is installed
        gradient_checkpointing: bool

else:
    Decoder = nn.Module
