"""γ and η under Transformers' tensor parallelism."""

import torch
from torch import nn

from hf_rope_ext.attention.lag_attention import Envelope
from hf_rope_ext.methods.jordan.settings import JORDAN


def select_local_heads(envelope: Envelope, layer: nn.Module) -> Envelope:
    """Return this rank's heads of `envelope`. The backward pass gathers the gradients of all ranks."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    weights = (weight for name, weight in layer.named_parameters() if JORDAN not in name)
    mesh = next((weight.device_mesh for weight in weights if isinstance(weight, DTensor)), None)
    if mesh is None:
        raise ValueError(
            f"This layer has fewer KV heads than the {envelope.gamma.shape[-2]} of γ and η, but no DTensor weights, "
            "so hf-rope-ext cannot determine which heads were sharded or pruned. Use Transformers' tensor "
            "parallelism."
        )
    mesh = mesh["tp"] if mesh.ndim > 1 else mesh

    def get_local_shard(values: torch.Tensor) -> torch.Tensor:
        replicated = DTensor.from_local(values, mesh, [Replicate()], run_check=False)
        return replicated.redistribute(mesh, [Shard(0)]).to_local()

    slopes = None if envelope.slopes is None else get_local_shard(envelope.slopes)
    return envelope._replace(gamma=get_local_shard(envelope.gamma), eta=get_local_shard(envelope.eta), slopes=slopes)
