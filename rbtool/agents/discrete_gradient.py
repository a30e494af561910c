"""The gradient of CQL's own discrete loss in closed form. Autograd costs as much as the network."""

import torch
from torch import Tensor

from rbtool.agents.double_q import DoubleQ
from rbtool.agents.transitions import Transitions


def discrete_gradient(
    core: DoubleQ, batch: Transitions, weight: float | Tensor, temperature: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """The gradient and metrics of huber(Q(s, a) - y) + w * (T * logsumexp(Q / T) - Q(s, a)).

    At Q(s, k), that is w * softmax(Q / T)[k], plus clip(Q(s, a) - y, delta) - w where k is a.
    """
    network = core.critic.network
    with torch.inference_mode():
        target = core.td_target(batch)
        outputs, trace = network.forward_pass(batch.observation)
        q, stored = outputs[0].t().contiguous(), batch.action.view(1, -1)
        q_data = q.gather(0, stored)
        scores = q / temperature
        error = q_data - target
        slope = error.clamp(-core.huber_delta, core.huber_delta)

        at_q = scores.softmax(dim=0).mul_(weight).scatter_add_(0, stored, slope - weight)
        gradient, _ = network.backward_pass(trace, at_q.mul_(batch.weight).t().unsqueeze(0))

        huber = slope * error.sub(slope, alpha=0.5)
        gap = scores.log_softmax(dim=0).gather(0, stored).mul_(-temperature)
        per_row = torch.cat([huber, gap, q_data])
    assert gradient is not None
    td_loss, penalty, mean_q = (per_row @ batch.metric_weight).unbind()
    td_error = error[0].abs() * batch.usable
    return gradient, {"td_loss": td_loss, "penalty": penalty, "q": mean_q, "td_error": td_error}
