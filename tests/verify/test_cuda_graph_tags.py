"""An operator that waits for a value from a GPU cannot be captured, and Inductor learns that from a tag."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
from tilewright.cases.catalog import checked_cases
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS
from tilewright.verify.audit import record_case

aten = torch.ops.aten
TARGET = GPU_TARGETS["sm_90"]


def waits(function, args, keywords):
    if function is aten.repeat_interleave.Tensor:
        return keywords.get("output_size") is None
    if function is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags))


class ReadBacks(TorchDispatchMode):
    """Looks inside our operators. `seen` says of each whether it read a value back."""

    def __init__(self):
        super().__init__()
        self.seen, self.running = {}, []

    def note(self):
        self.seen.update(dict.fromkeys(self.running, True))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace != "tilewright":
            if waits(function, args, kwargs or {}):
                self.note()
            return function(*args, **(kwargs or {}))
        self.seen.setdefault(function, False)
        self.running.append(function)
        try:
            with self:
                return function.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)
        finally:
            self.running.pop()

    def untagged(self):
        return {each._opname for each, reads in self.seen.items() if reads and not is_tagged(each)}


def is_tagged(operator):
    return torch.Tag.cudagraph_unsafe in operator.tags


@pytest.fixture
def read_backs(monkeypatch):
    mode, to_list = ReadBacks(), torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: mode.note() or to_list(tensor))
    with mode:
        yield mode


def test_no_case_reads_back_inside_an_untagged_operator(read_backs):
    for case in checked_cases():
        if case.size.value == "small":
            record_case(case, case.dtypes[0], TARGET)
    assert len(read_backs.seen) > 40 and read_backs.untagged() == set()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("layer", [tw.nn.Embedding, tw.nn.EmbeddingBag])
def test_only_a_sparse_embedding_gradient_is_kept_out(read_backs, layer, sparse):
    with tiles_for(TARGET):
        layer(5, 4, padding_idx=0, sparse=sparse)(torch.tensor([[0, 1, 2]])).sum().backward()
    assert any(read_backs.seen.values()) == sparse
    assert read_backs.seen == {each: is_tagged(each) for each in read_backs.seen}


def test_attention_that_must_find_its_layout_is_kept_out(read_backs):
    q, indices = torch.randn(1, 1, 3, 4, requires_grad=True), [torch.arange(4), torch.arange(3)]
    torch.ops.tilewright.sparse_attention(q, q, q, None, None, indices, False, 1, [0, 0], None)[0].sum().backward()
    assert list(read_backs.seen.values()) == [True, True] and read_backs.untagged() == set()


def test_sparse_adam_with_a_tensor_for_its_rate_is_kept_out(read_backs):
    tables = [torch.zeros(5, 4) for _ in range(3)]
    tw.ops.sparse_adam_(*tables, torch.tensor([1]), torch.ones(1, 4), step=1, lr=torch.tensor(0.1))
    assert list(read_backs.seen.values()) == [True] and read_backs.untagged() == set()
