import pytest
import torch
from torch import nn

from tests.checkpoint.support import assert_identical, refused, saved, tensors
from tilewright.checkpoint import CheckpointError


class Versioned(nn.Linear):
    def __init__(self, version):
        super().__init__(2, 2)
        self.version = version

    def get_extra_state(self):
        return {"version": self.version}

    def set_extra_state(self, state):
        if state["version"] > 2:
            raise ValueError("too new")
        self.version = state["version"]


def test_a_module_that_refuses_its_extra_state_leaves_all_as_it_was(tmp_path):
    checkpoint = saved(tmp_path, nn.Sequential(Versioned(1), Versioned(3)))
    message = refused(checkpoint, nn.Sequential(Versioned(2), Versioned(2)))
    assert "'1._extra_state' refused what was saved: ValueError: too new" in message


def test_a_hook_that_fails_afterwards_is_reported_as_such(tmp_path):
    original, model = nn.Linear(2, 2), nn.Linear(2, 2)
    model.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with pytest.raises(CheckpointError, match=r"was loaded, but a load hook.*ZeroDivisionError"):
        saved(tmp_path, original).load(model)
    assert_identical(model.state_dict(), original.state_dict())


@pytest.mark.parametrize("options", [{"cast": True}, {"rules": "b -> b, dtype=float32"}])
def test_a_cast_that_torch_lacks_is_refused_before_any_write(tmp_path, options):
    packed = torch.ones(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert "torch cannot convert" in refused(
        saved(tmp_path, tensors(a=2) | {"b": packed}), tensors(a=2, b=2), **options
    )
