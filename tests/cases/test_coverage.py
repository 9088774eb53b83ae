from pathlib import Path

import torch

import tilewright.ops.sparse  # noqa: F401
from tests.operators import Operators
from tilewright.cases.case import Size
from tilewright.cases.catalog import checked_cases
from tilewright.cases.maker import Maker
from tilewright.runtime.launch import checked_mode

# It computes nothing: it raises an error from inside a compiled graph.
ONLY_RAISES = {"refuse_table_gradient"}


def test_a_small_case_reaches_every_operator(device, set_threads):
    set_threads(2)
    with checked_mode(False), Operators() as reached:
        for case in checked_cases():
            if case.size == Size.SMALL:
                make = Maker(device, case.dtypes[0])
                with case.settings():
                    case.evaluate(case.ours, case.inputs(make), make.like)
    defined = {
        name.removeprefix("tilewright::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("tilewright::")
    }
    assert defined - set(reached) - {"library_probe"} == ONLY_RAISES


def test_the_schemas_that_an_exported_program_may_hold_are_as_released():
    for schema in (Path(__file__).parent / "release" / "schemas.txt").read_text().splitlines():
        operator = getattr(torch.ops.tilewright, schema.partition("(")[0]).default
        assert str(operator._schema) == f"tilewright::{schema}"
