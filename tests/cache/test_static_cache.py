"""What CUDA graphs need of a decode step: one graph, one set of shapes, and no read on the host."""

import pytest
import torch
from transformers import CompileConfig

from tests import tiny
from tests.generation.test_generation import assert_same_generation, build_left_padded_inputs, generate

ROPES = [*tiny.ALL_TYPES, tiny.BARE_YARN]
CASES = [("llama", rope, padded) for rope in ROPES for padded in (False, True)]
CASES += [(tiny.HYBRID, tiny.STABILIZED, True), ("qwen3_5", tiny.BARE_YARN, True)]
HOST_READS = ("item", "tolist", "_local_scalar_dense", "nonzero", "numpy", "cpu")


@pytest.mark.parametrize(("family", "rope", "padded"), CASES, ids=tiny.name_of)
def test_every_step_after_the_prompt_runs_one_static_graph(family, rope, padded):
    graphs, shapes = [], []

    def record(graph, _):
        graphs.append(graph)
        return lambda *inputs: shapes.append([(x.shape, x.stride()) for x in inputs]) or graph(*inputs)

    torch.compiler.reset()
    model, inputs = tiny.load(family, rope), build_left_padded_inputs(9 if padded else 61, 61)
    config = CompileConfig(fullgraph=True, dynamic=None, backend=record, mode=None)
    config._compile_all_devices = True
    actual = generate(model, **inputs, cache_implementation="static", compile_config=config)
    assert_same_generation(actual, generate(model, **inputs, use_cache=False))
    assert len(graphs) == 1
    assert shapes == [shapes[0]] * 5
    assert not [node for node in graphs[0].graph.nodes if str(node.target).rpartition(".")[2] in HOST_READS]
