from itertools import product

import pytest

from tests.sampling import covering_sample


def sample_of(seed=0, **values):
    rows = [dict(zip(values, row, strict=True)) for row in product(*values.values())]
    return [rows[row] for row in sorted(covering_sample(rows, seed))]


@pytest.mark.parametrize(("names", "dtypes", "targets"), [(1, 4, 1), (8, 4, 1), (2, 4, 5), (3, 2, 2)])
def test_every_value_runs_in_as_few_tests_as_can_be(names, dtypes, targets):
    values = {"name": range(names), "dtype": range(dtypes), "target": range(targets)}
    sample = sample_of(**values)
    assert {name: {row[name] for row in sample} for name in values} == {name: set(values[name]) for name in values}
    assert len(sample) == max(names, dtypes, targets)


def test_other_parameters_keep_their_whole_product():
    sample = sample_of(name=["relu", "gelu", "silu"], checked=[False, True], dtype=["float32", "float16"])
    assert [(row["name"], row["checked"]) for row in sample] == list(product(["relu", "gelu", "silu"], [False, True]))


def test_the_seed_alone_decides_the_sample():
    first, again, other = (sample_of(seed, name=range(8), dtype=range(4)) for seed in ("one", "one", "another"))
    assert first == again != other
