"""Partitions a model's layers across devices.

`device_map="auto"` balances weights only, and ignores the KV cache, which can be several times larger.
"""

import itertools
from collections.abc import Mapping, Sequence

from torch import nn
from transformers import PreTrainedModel


class ModelLayout:
    """The names of a model's decoder layers, and of the modules that go with its first or its last layer."""

    def __init__(self, model: PreTrainedModel) -> None:
        names = {module: name for name, module in model.named_modules()}
        layers = model.get_decoder().layers
        self.layers_name, self.layer_count = names[layers], len(layers)
        self.first_modules: list[str] = []
        self.last_modules: list[str] = []
        head: nn.Module | None = model.get_output_embeddings()
        is_head_tied = head is not None and head.weight is model.get_input_embeddings().weight
        path = self.layers_name.split(".")
        for depth, component in enumerate(path):
            for name, module in model.get_submodule(".".join(path[:depth])).named_children():
                if name != component:
                    is_last = name.endswith("norm") or (module is head and not is_head_tied)
                    (self.last_modules if is_last else self.first_modules).append(names[module])

    def sum_by_layer(self, parameter_bytes: Mapping[str, float]) -> list[float]:
        """Return each layer's bytes, including those of the modules that go with it."""
        layer_bytes, prefix = [0.0] * self.layer_count, f"{self.layers_name}."
        last_prefixes = tuple(f"{name}." for name in self.last_modules)
        for name, size in parameter_bytes.items():
            if name.startswith(prefix):
                layer_bytes[int(name.removeprefix(prefix).partition(".")[0])] += size
            else:
                layer_bytes[-1 if name.startswith(last_prefixes) else 0] += size
        return layer_bytes


def can_partition(layer_bytes: Sequence[float], device_count: int, capacity: float) -> bool:
    """Return whether consecutive layers fit on `device_count` devices of `capacity` bytes each."""
    used_count, used_bytes = 1, 0.0
    for size in layer_bytes:
        if used_bytes + size > capacity:
            used_count, used_bytes = used_count + 1, 0.0
        used_bytes += size
    return used_count <= device_count and max(layer_bytes) <= capacity


def partition_layers(layer_bytes: Sequence[float], device_count: int) -> list[range]:
    """Return each device's layer indices, such that the fullest device holds the fewest bytes."""
    offsets, layer_count = [0.0, *itertools.accumulate(layer_bytes)], len(layer_bytes)
    # For each prefix of the layers: the devices' bytes in descending order, and their layer ranges.
    best = {stop: ([offsets[stop]], [range(stop)]) for stop in range(1, layer_count + 1)}
    for used_count in range(1, min(device_count, layer_count)):
        best = {
            stop: min(
                (
                    (sorted([*sizes, offsets[stop] - offsets[start]], reverse=True), [*ranges, range(start, stop)])
                    for start, (sizes, ranges) in best.items()
                    if start < stop
                ),
                key=lambda candidate: candidate[0],
            )
            for stop in range(used_count + 1, layer_count + 1)
        }
    return best[layer_count][1]
