"""CQL's actor for mixed actions, which hold choices beside or in place of amounts.

The critics read the whole action, with each choice one-hot. The actor draws an action b, and each
part then learns with the others held at b:

- The amounts follow Q's slope and are rewarded for their entropy, as in soft actor-critic.
- A choice has no slope, so each of its options is valued in turn, and `tether` scores them.
"""

import torch
from torch import Tensor

from rbtool.agents.base import Loss
from rbtool.agents.sac import SoftActorCritic
from rbtool.agents.tether import tethered_choice_loss, tethered_loss
from rbtool.agents.transitions import Transitions


class MixedActorCritic(SoftActorCritic):
    """Soft actor-critic, whose entropy and its weight are those of the amounts alone."""

    def actor_loss(self, batch: Transitions, *, clone: bool = False, reach: float = 1.0) -> Loss:
        head, outputs = self.head, self.actor.at(batch.observation)
        action, log_density = head.sample(outputs, self.random.normal(*batch.action.shape))
        if clone:
            loss = -head.log_prob(outputs, batch.action).mean()
        else:
            loss = outputs.new_zeros(())
            for choice in head.choices:
                q = self._option_values(batch.observation, action, choice)
                stored = batch.action[:, choice]
                loss = loss + tethered_choice_loss(q, outputs[:, choice], stored, reach)
            if head.amount_count:
                loss = loss + self._amounts_loss(batch, outputs, action, reach)
        if not head.amount_count:
            return Loss(loss)
        entropy = (head.log_prob_of_choices(outputs[:, : head.size], action) - log_density).mean()
        return Loss(loss - self.alpha.value * entropy, {"entropy": entropy})

    def improve_actor(self, loss: Loss) -> dict[str, Tensor]:
        metrics = {"actor_loss": loss.total, **loss.metrics}
        self.actor_optimizer.minimise(loss.total)
        if "entropy" in metrics:
            metrics["alpha"] = self.alpha.value
            self.alpha.step(metrics["entropy"].detach() + self.head.amount_count)
        return metrics

    @torch.no_grad()
    def _option_values(self, observation: Tensor, action: Tensor, choice: slice) -> Tensor:
        """Return the [B, options] values of an action, with each option of one choice in turn."""
        options = torch.eye(choice.stop - choice.start, device=action.device)
        variants = action.repeat(len(options), 1, 1)
        variants[:, :, choice] = options.unsqueeze(1)
        return self.critic.network.q(observation, variants).amin(dim=0).t()

    def _amounts_loss(
        self, batch: Transitions, outputs: Tensor, action: Tensor, reach: float
    ) -> Tensor:
        place = self.head.amounts
        amounts = action[:, place]
        whole = torch.cat([action[:, : place.start].detach(), amounts], dim=1)
        q = self.critic.network.q(batch.observation, whole, frozen=True).min(dim=0).values
        return tethered_loss(q, amounts, batch.action[:, place], reach, outputs[:, place].tanh())
