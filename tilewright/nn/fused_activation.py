"""A layer with `activation=` must not pass for its twin in `torch.nn`.

Libraries such as peft and timm wrap and rebuild layers by their class, and would misplace or drop the activation. So
each twin has a sibling, such as `LinearAct`, with the same attributes and keys, and becomes it when given one.
"""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from tilewright.nn.deferring import as_twin, is_foreign
from tilewright.ops.checks import check_activation


class WithActivation(torch.nn.Module):
    """A layer with a fused activation. It takes its attributes and parameters from a new instance of `_twin`."""

    activation: str | None
    _twin: ClassVar[type[torch.nn.Module]]

    # `torch.nn.utils.skip_init` looks for a parameter named `device`.
    def __init__(self, *args: Any, activation: str | None, device: Any = None, **keywords: Any) -> None:
        check_activation(type(self).__name__, activation)
        twin = self._twin(*args, **(keywords if device is None else keywords | {"device": device}))
        self.__setstate__(vars(twin) | {"activation": activation})

    def reset_parameters(self) -> None:
        self._twin.reset_parameters(self)  # type: ignore[attr-defined]

    def extra_repr(self) -> str:
        return self._twin.extra_repr(self) + (f", activation={self.activation!r}" if self.activation else "")


class Twin(torch.nn.Module):
    """One of our layers that subclasses torch's, for as long as it has no activation."""

    _sibling: ClassVar[type[WithActivation]]

    def __init__(self, *args: Any, device: Any = None, activation: str | None = None, **keywords: Any) -> None:
        """The other arguments are torch's, which differ between its versions. `skip_init` looks for `device`."""
        super().__init__(*args, **(keywords if device is None else keywords | {"device": device}))
        self.activation = activation

    def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
        if is_foreign(self, input):
            return as_twin(self, self._sibling._twin, input)
        return super().forward(input)

    @property
    def activation(self) -> str | None:
        return None

    @activation.setter
    def activation(self, name: str | None) -> None:
        if name is None:
            return
        check_activation(type(self).__name__, name)
        if "_sibling" not in vars(type(self)):
            raise TypeError(
                f"{type(self).__name__} cannot take activation={name!r}: it would pass for torch's plain layer, and "
                f"other libraries would drop the activation. Derive it from tw.nn.{self._sibling.__name__}"
            )
        self.__class__ = self._sibling  # type: ignore[assignment]
        self.__setstate__({"activation": name})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle may hold the activation beside the twin's class."""
        super().__setstate__({name: value for name, value in state.items() if name != "activation"})
        self.activation = state.get("activation")
