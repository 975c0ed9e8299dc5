import pytest

from tests.engines.exports import CASES, assert_table_matches, run_reader


@pytest.fixture(scope="module")
def tables(exports):
    return run_reader("sglang", "sglang_tables", exports[0])


@pytest.mark.parametrize("name", CASES)
def test_sglang_table_matches_plugin(tables, name):
    assert_table_matches(name, tables[name])
