"""Adam, and the two things that are learned with it: networks with a target, and multipliers."""

import copy
import math

import torch
from torch import Tensor
from torch.optim.adam import adam

from rbtool.models.networks import Network
from rbtool.models.state import Stateful


class Adam(Stateful):
    """Torch's fused Adam for a single tensor, without the bookkeeping of `torch.optim`.

    Args:
        weight_decay: The decay of AdamW, which is apart from the gradient.
    """

    STATE = ("first_moment", "second_moment", "steps")

    def __init__(
        self, parameter: Tensor, lr: float, weight_decay: float = 0.0, beta2: float = 0.999
    ) -> None:
        self.parameter = parameter
        self.lr: float | Tensor = lr
        self.weight_decay, self.beta2 = weight_decay, beta2
        self.first_moment = torch.zeros_like(parameter)
        self.second_moment = torch.zeros_like(parameter)
        self.steps = parameter.new_zeros(())

    def set_rate(self, lr: float) -> None:
        """Change the learning rate. It becomes a tensor, which a recorded update can read."""
        if isinstance(self.lr, Tensor):
            self.lr.fill_(lr)
        else:
            dtype = torch.float64 if self.steps.is_cpu else torch.float32
            self.lr = self.steps.new_full((), lr, dtype=dtype)

    def minimise(self, loss: Tensor) -> None:
        self.step(*torch.autograd.grad(loss, self.parameter))

    @torch.no_grad()
    def step(self, gradient: Tensor) -> None:
        adam(
            params=[self.parameter],
            grads=[gradient.contiguous()],
            exp_avgs=[self.first_moment],
            exp_avg_sqs=[self.second_moment],
            max_exp_avg_sqs=[],
            state_steps=[self.steps],
            lr=self.lr,
            beta1=0.9,
            beta2=self.beta2,
            eps=1e-8,
            weight_decay=self.weight_decay,
            decoupled_weight_decay=self.weight_decay > 0,
            amsgrad=False,
            maximize=False,
            fused=True,
        )


class Learner(Stateful):
    """A network with its optimiser, and a target copy that follows it slowly."""

    STATE = ("network", "target", "optimizer")

    def __init__(self, network: Network, lr: float, polyak_rate: float) -> None:
        self.network = network
        self.target = copy.deepcopy(network, {id(network.vision): network.vision})
        self.target.flat.requires_grad_(False)
        self.optimizer = Adam(network.flat, lr)
        self.polyak_rate = polyak_rate

    def minimise(self, loss: Tensor) -> None:
        """Take one step down the loss, and move the target towards the new weights."""
        self.optimizer.minimise(loss)
        self.move_target()

    def move_target(self) -> None:
        self.target.weights.lerp_(self.network.weights, self.polyak_rate)


class Multiplier(Stateful):
    """A positive weight that starts at 1, and is learned through its logarithm."""

    STATE = ("log_value", "optimizer")
    LIMIT = 1e6

    def __init__(self, lr: float, device: torch.device) -> None:
        self.log_value = torch.zeros((), dtype=torch.float32, device=device)
        self.optimizer = Adam(self.log_value, lr)

    @property
    def value(self) -> Tensor:
        return self.log_value.exp()

    def step(self, log_gradient: Tensor) -> None:
        """Take one step, given the loss's gradient with respect to the weight's logarithm."""
        self.optimizer.step(log_gradient.detach())
        self.log_value.clamp_(max=math.log(self.LIMIT))
