import pytest
import torch

from tilewright.ops.optim import adam_, sgd_


def tensors(device):
    return [torch.rand(4, 5, device=device), torch.rand(7, device=device)]


def params_and_masters(device):
    wide, master = tensors(device)
    return [wide, master.bfloat16()], [master]


def sgd_arguments(device):
    lr = torch.tensor(0.1, device=device)
    params, masters = params_and_masters(device)
    return (params, tensors(device), tensors(device), masters, lr, 0.0, 0.9, 0.0, 0.01, False, False, None, None)


def adam_arguments(device):
    steps = [torch.zeros((), device=device) for _ in range(2)]
    params, masters = params_and_masters(device)
    lists = (params, *[tensors(device) for _ in range(3)], [], steps, masters)
    return (*lists, None, None, None, 0.1, 0.9, 0.99, 1e-8, 0.01, True, False, None, None)


each_operator = pytest.mark.parametrize(("operator", "arguments"), [(sgd_, sgd_arguments), (adam_, adam_arguments)])


@each_operator
def test_compiles_whole(operator, arguments, device):
    torch.compiler.reset()
    results = []
    for function in (operator, torch.compile(lambda *args: operator(*args), fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        args = arguments(device)
        function(*args)
        results.append(args)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@each_operator
def test_lists_of_unequal_length(operator, arguments, device):
    params, grads, *rest = arguments(device)
    with pytest.raises(RuntimeError, match="each of the 2 parameters"):
        operator(params, grads[:1], *rest)
    with pytest.raises(RuntimeError, match="master weight for each of the 2 16-bit parameters"):
        operator([param.half() for param in params], grads, *rest)
