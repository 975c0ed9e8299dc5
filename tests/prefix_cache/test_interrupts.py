"""A KeyboardInterrupt at each line of the cache code, in `Reader.read` and `Reader.generate`."""

import linecache
import sys
from pathlib import Path

import pytest
import torch
from transformers import StaticCache

import hf_rope_ext
from hf_rope_ext import CompactCache, Reader
from tests import tiny

ROOT = Path(hf_rope_ext.__file__).parent
FILES = {str(ROOT / name) for name in ("prefix_cache/cache.py", "prefix_cache/reader.py", "prefix_cache/completion.py")}
FILES |= {str(ROOT / "cache" / name) for name in ("snapshot.py", "layer.py", "buffer.py")}
PREFIX, ADDITION, PROMPT = tiny.tokens(1, 69).split([56, 10, 3], 1)  # the addition needs a larger YaRN factor
OPTIONS = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}


def trace_lines(function, interrupt_index=None):
    """Return the lines that ran, and the interrupt, which holds its frames as a notebook's last error does."""
    lines = []

    def trace(frame, event, _):
        location = frame.f_code.co_filename, frame.f_lineno
        # CPython handles no signal between a `with` on a lock and its release, though it does report a line there.
        if event == "line" and "with reader._lock" not in linecache.getline(*location):
            lines.append(location)
            if len(lines) - 1 == interrupt_index:
                raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename in FILES else None)
    try:
        with torch.inference_mode(False), torch.enable_grad():  # restores the modes if a `with` was cut short
            function()
    except KeyboardInterrupt as interrupt:
        return lines, interrupt
    finally:
        sys.settrace(previous)
    return lines, None


@pytest.mark.parametrize(
    ("family", "rope", "cache_type", "method"),
    [
        (tiny.HYBRID, tiny.CHUNKED, None, "generate"),
        (tiny.HYBRID, tiny.BARE_YARN, CompactCache, "read"),
        ("olmo3", tiny.YARN, StaticCache, "generate"),
        ("olmo3", tiny.YARN, None, "read"),
    ],
    ids=tiny.name_of,
)
def test_interrupt_at_any_line_leaves_a_consistent_reader(family, rope, cache_type, method):
    model = tiny.load(family, rope)

    def create_reader(ids=PREFIX):
        options = {"max_cache_len": 80} if cache_type is StaticCache else {}
        return Reader(model, cache_type and cache_type(model.config, **options)).read(ids)

    def run():
        return reader.read(ADDITION) if method == "read" else reader.generate(ADDITION[:, :4], max_new_tokens=2)

    def get_logits(reader):
        return reader.generate(PROMPT, **OPTIONS).logits[0]

    extended = create_reader().read(ADDITION)
    expected = {56: get_logits(create_reader()), 66: get_logits(extended)}
    reader = create_reader()
    lines, _ = trace_lines(run)
    # The last run of each line, and every run of those that restore a layer.
    indices = {*{line: index for index, line in enumerate(lines)}.values()}
    indices |= {
        index for index, (file, number) in enumerate(lines) if "layer.__dict__" in linecache.getline(file, number)
    }
    assert len(indices) > 100
    for index in sorted(indices):
        reader = create_reader() if method == "read" else reader
        _, interrupt = trace_lines(run, index)
        assert interrupt is not None
        length = reader.ids.shape[1]
        assert length == 56 or (method == "read" and index > len(lines) - 20), lines[index]
        assert torch.equal(get_logits(reader), expected[length]), lines[index]
