"""Adam for a single tensor, and the multipliers that are learned with it."""

import math

import torch
from torch import Tensor

from rbtool.agents.state import Stateful


class Adam(Stateful):
    """`torch.optim.Adam` at its defaults, without its import time and per-step bookkeeping."""

    STATE = ("first_moment", "second_moment", "steps")

    def __init__(self, parameter: Tensor, lr: float) -> None:
        self.parameter = parameter
        self.lr: float | Tensor = lr
        self.first_moment = torch.zeros_like(parameter)
        self.second_moment = torch.zeros_like(parameter)
        self.steps = parameter.new_zeros(())

    def set_rate(self, lr: float) -> None:
        """For schedules. On a GPU the rate is kept there, where a CUDA graph sees it change."""
        if isinstance(self.lr, Tensor):
            self.lr.fill_(lr)
        else:
            self.lr = self.steps.new_full((), lr) if self.steps.is_cuda else lr

    def minimise(self, loss: Tensor) -> None:
        (gradient,) = torch.autograd.grad(loss, self.parameter)
        self.step(gradient)

    @torch.no_grad()
    def step(self, gradient: Tensor) -> None:
        self.steps += 1
        torch._fused_adam_(
            [self.parameter],
            [gradient.contiguous()],
            [self.first_moment],
            [self.second_moment],
            [],
            [self.steps],
            lr=self.lr,
            beta1=0.9,
            beta2=0.999,
            weight_decay=0.0,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )


class Multiplier(Stateful):
    """A positive weight, learned through its logarithm. It starts at 1."""

    STATE = ("log_value", "optimizer")
    LIMIT = 1e6

    def __init__(self, lr: float, device: torch.device) -> None:
        self.log_value = torch.zeros((), dtype=torch.float32, device=device)
        self.optimizer = Adam(self.log_value, lr)

    @property
    def value(self) -> Tensor:
        return self.log_value.exp()

    def step(self, log_gradient: Tensor) -> None:
        """Descend, given the loss's gradient with respect to the logarithm."""
        self.optimizer.step(log_gradient.detach())
        self.log_value.clamp_(max=math.log(self.LIMIT))
