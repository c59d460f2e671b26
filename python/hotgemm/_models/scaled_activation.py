"""The activation function of an MLP that AWQ has scaled."""

from __future__ import annotations

from torch import Tensor, nn


class ScaledActivation(nn.Module):
    """AWQ multiplied the next weight's columns by `scales`. No layer before a nonlinearity can take the inverse."""

    def __init__(self, act: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act, self.scales = act, nn.Parameter(scales, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.act(x)
        return y / self.scales.to(y.device, y.dtype)
