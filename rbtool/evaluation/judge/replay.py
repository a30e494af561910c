"""The memory that a recurrent policy would have had at each step of a log."""

import numpy as np
import torch
from torch import Tensor

from rbtool.data.dataset import rows_per_chunk
from rbtool.data.episodes import NO_ROW
from rbtool.data.steps import Array
from rbtool.models.logged_steps import LoggedSteps
from rbtool.models.policy import Policy
from rbtool.models.signature import Signature


class ReplayedMemories:
    """Shows a policy each episode from its start, with the logged actions and rewards.

    Of a log that is too large to use whole, it keeps the memories only where they are asked for.
    """

    def __init__(self, steps: LoggedSteps, signature: Signature) -> None:
        self._steps = steps
        # `NO_ROW` finds the last slot, which leads to the zeros that begin an episode.
        self._slots = np.append(np.full(steps.count, -1), 0)
        self._kept = torch.zeros(1, signature.recall.memory_size)

    def after(self, policy: Policy, rows: Array) -> Tensor:
        """Return the memory that the policy has once it has seen each of these rows."""
        if (self._slots[rows] < 0).any():
            used = self._steps.sequence
            wanted = np.unique(np.concatenate([rows, used, self._steps.links.previous[used]]))
            wanted = wanted[self._slots[wanted] < 0]
            found = self._replay(policy, wanted)
            self._slots[wanted] = len(self._kept) + np.arange(len(wanted))
            self._kept = torch.cat([self._kept, found])
        return self._kept[self._slots[rows]]

    @torch.no_grad()
    def _replay(self, policy: Policy, wanted: Array) -> Tensor:
        """Run the episodes side by side, each as far as the last of its wanted rows."""
        steps, links = self._steps, self._steps.links
        place = np.full(steps.count, NO_ROW)
        place[wanted] = np.arange(len(wanted))
        ends = np.full(steps.episodes, -1)
        np.maximum.at(ends, links.episode[wanted], links.position[wanted])
        firsts = np.flatnonzero((links.position == 0) & (ends[links.episode] >= 0))
        found = self._kept.new_empty(len(wanted), self._kept.shape[1])
        size = rows_per_chunk(4 * policy.widest_layer)
        # The network never sees a mask, so every action may as well be allowed.
        mask = torch.ones(1, policy.actions.size, dtype=torch.bool)
        for start in range(0, len(firsts), size):
            rows, memory = firsts[start : start + size], None
            while len(rows):
                leaves = steps.observed(policy.signature, rows, memory=memory)
                _, memory = policy.decide(leaves, mask)
                assert memory is not None
                is_wanted = place[rows] != NO_ROW
                found[place[rows[is_wanted]]] = memory[torch.from_numpy(is_wanted)]
                goes_on = links.position[rows] < ends[links.episode[rows]]
                rows, memory = links.following[rows[goes_on]], memory[torch.from_numpy(goes_on)]
        return found
