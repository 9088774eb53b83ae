import pytest
import torch

from tilewright.runtime.launch import cpu_vectors


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def device():
    """A GPU when there is one."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=["avx512", "avx2", "neon"])
def every_vector_width(request):
    with cpu_vectors(request.param):
        yield


@pytest.fixture(autouse=True, scope="session")
def full_float32_convolutions():
    """On a GPU, torch lets convolutions use tf32 unless told otherwise."""
    torch.backends.cudnn.allow_tf32 = False
