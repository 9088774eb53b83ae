import gc
import os
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from tests.sampling import covering_sample
from tilewright.runtime.launch import checked_mode, cpu_vectors

CHECKED_FOLDERS = [Path(__file__).parent / name for name in ("ops", "nn", "optim", "serving", "verify")]
SAMPLED_FOLDERS = [*CHECKED_FOLDERS, *(Path(__file__).parent / name for name in ("cases", "kernels"))]


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="run a sample of each product of dtype, layout and tile")


def pytest_make_parametrize_id(val, argname):
    """Workers must collect the same names, and the bytes of an archive hold the time at which it was made."""
    return argname if isinstance(val, bytes) else None


def sampled_out(items):
    products = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and any(map(item.path.is_relative_to, SAMPLED_FOLDERS)):
            products[item.parent, item.originalname].append(item)
    for product in products.values():
        kept = covering_sample([item.callspec.params for item in product], seed=product[0].originalname)
        yield from (item for row, item in enumerate(product) if row not in kept)


# Last, so that the sample is of what -k and -m have selected.
@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("sample"):
        left_out = set(sampled_out(items))
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    """Torch and the collected tests last for the whole run. Each full garbage collection would walk them again."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A hook, because a fixture would start after those of wider scope. The variable reaches subprocesses."""
    if os.environ.get("TILEWRIGHT_CHECKED") == "0" or not any(map(item.path.is_relative_to, CHECKED_FOLDERS)):
        return (yield)
    with checked_mode(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CHECKED", "1")
        return (yield)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def device():
    """A GPU when there is one."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=["avx512", "avx2", "neon"])
def every_vector_width(request):
    with cpu_vectors(request.param):
        yield


@pytest.fixture(autouse=True, scope="session")
def full_float32_convolutions():
    """On a GPU, torch lets convolutions use tf32 unless told otherwise."""
    torch.backends.cudnn.allow_tf32 = False
