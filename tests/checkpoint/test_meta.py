import pytest
import torch
from torch import nn

from tests.checkpoint.support import assert_identical, saved
from tilewright.checkpoint import CheckpointError


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 3),
        lambda: nn.utils.weight_norm(nn.Linear(3, 3)),
        lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
    ],
)
def test_modules_that_refer_to_their_own_parameters_get_memory(tmp_path, make):
    original, inputs = make(), torch.randn(2, 3)
    with torch.device("meta"):
        model = make()
    parameters = list(model.parameters())
    saved(tmp_path, original).load(model, device="cpu")
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    for each in (original, model):
        each(inputs)[0].sum().backward()
    assert_identical([each.grad for each in parameters], [each.grad for each in original.parameters()])


def test_a_parameter_that_cannot_be_swapped_is_refused_before_any_other_is(tmp_path):
    model = nn.Linear(3, 3, device="meta")
    graph = model.bias * model.bias
    checkpoint = saved(tmp_path, nn.Linear(3, 3))
    with pytest.raises(CheckpointError, match="'bias' cannot leave the meta device"):
        checkpoint.load(model, device="cpu")
    assert model.weight.is_meta
    del graph
    checkpoint.load(model, device="cpu")
    assert not model.bias.is_meta


def test_a_plain_attribute_that_would_stay_is_named(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3, device="meta"))
    model[0].mask = torch.ones(3, device="meta")
    checkpoint = saved(tmp_path, nn.Sequential(nn.Linear(3, 3)))
    with pytest.raises(CheckpointError, match=r"'0\.mask' is not loaded"):
        checkpoint.load(model, device="cpu")
    assert checkpoint.load(model, device="cpu", strict=False).on_meta == ["0.mask"]
