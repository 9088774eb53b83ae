import pytest
import torch


@pytest.fixture
def trained():
    """A model and its AdamW after two steps. The optimizer's order is weights first, then biases."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 2))
    groups = [{"params": [layer.weight for layer in model]}, {"params": [layer.bias for layer in model], "lr": 0.5}]
    optimizer = torch.optim.AdamW(groups, lr=0.1)
    for _ in range(2):
        model(torch.randn(4, 3)).square().sum().backward()
        optimizer.step()
    return model, optimizer


@pytest.fixture
def order():
    return ["0.weight", "1.weight", "0.bias", "1.bias"]


@pytest.fixture
def assert_holds(trained, order):
    """Checks that contents have the weights of `trained`, and its optimizer too if asked."""
    model, optimizer = trained

    def check(contents, with_optimizer=False):
        weights = {key: values.read() for key, values in contents.weights.items()}
        torch.testing.assert_close(weights, dict(model.state_dict()), rtol=0, atol=0)
        if with_optimizer:
            (saved,) = contents.optimizers()
            state = {key: {name: x.read() for name, x in own.items()} for key, own in saved.state.items()}
            expected = {key: optimizer.state[param] for key, param in model.named_parameters()}
            torch.testing.assert_close(state, expected, rtol=0, atol=0)
            assert [group.keys for group in saved.groups] == [order[:2], order[2:]]
            for group, live in zip(saved.groups, optimizer.param_groups, strict=True):
                assert group.options.read(True) == {name: x for name, x in live.items() if name != "params"}

    return check


@pytest.fixture
def fingerprint(tmp_path):
    return lambda: {
        file: (file.read_bytes(), file.stat().st_mtime_ns) for file in tmp_path.rglob("*") if file.is_file()
    }
