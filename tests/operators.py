"""Which of our operators a call runs."""

from torch.utils._python_dispatch import TorchDispatchMode


class Operators(TorchDispatchMode):
    """Lists the names of our operators as they are called."""

    def __enter__(self):
        self.names = []
        super().__enter__()
        return self.names

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "tilewright":
            self.names.append(function._opname)
        return function(*args, **(kwargs or {}))


def operators_of(model, *inputs, **options):
    with Operators() as names:
        model(*inputs, **options)
    return names
