"""The kernels on the KV splits of a paged cache with non-contiguous pages."""

import pytest

from tests import tiny
from tests.integrations.vllm.test_paged import PAGES_PER_REQUEST, measure_max_error


@pytest.mark.parametrize("rope", [tiny.STABILIZED | {"alibi": True}, tiny.CHUNKED, tiny.GROUPED], ids=tiny.name_of)
def test_each_request_matches_reference(run_interpreted, rope):
    pages, passes = list(reversed(range(3 * PAGES_PER_REQUEST))), [(1, 3, 0), (1, 1, 1)]
    assert run_interpreted(measure_max_error, rope, passes, pages, 16, slice(1, 2), (5, 5)) < 1e-5
