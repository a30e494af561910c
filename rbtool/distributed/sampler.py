"""A remote buffer's sampler: it shares a sample out among the shards, as if they were one buffer.

The user's sampler stays in the learner's process, and keeps all that a draw changes: the random
state, beta and the pass. Each request tells the shards' own samplers what they need of that.
"""

from typing import Any, TypeAlias

import numpy as np
import torch

from rbtool.buffers.base import Draw, Rewind
from rbtool.buffers.samplers.base import Mass, nothing_to_sample
from rbtool.buffers.samplers.passes import PassSampler
from rbtool.buffers.samplers.prioritized import PrioritizedSampler
from rbtool.buffers.samples import annotate
from rbtool.containers import name_time
from rbtool.data.steps import TRUNCATED, Array
from rbtool.distributed.actors import ShardActors
from rbtool.distributed.shard import DrawRequest, SamplePart, by_shard, from_index, interleave
from rbtool.options import Count, check

Drawn: TypeAlias = tuple[list[SamplePart], Array]
"""The parts of a sample, and the place in the sample of each of their rows or slices."""


class ShardedSampler:
    def __init__(self, shards: ShardActors, sampler: Any) -> None:
        self._shards, self._sampler = shards, sampler
        self.pass_began: dict[int, int] = {}
        """How many rows each shard had appended when the pass began."""

    def bookmark(self) -> Rewind:
        rewind_sampler, began = self._sampler.bookmark(), self.pass_began

        def rewind() -> None:
            rewind_sampler()
            self.pass_began = began

        return rewind

    def draw(self, batch_size: int) -> Draw:
        batch_size = check("batch_size", batch_size, Count)
        sampler, slicing = self._sampler, getattr(self._sampler, "slicing", None)
        sampler.follow_torch()
        count, steps_each = slicing.shape(batch_size) if slicing else (batch_size, 1)
        request = DrawRequest(self._settings(steps_each), steps_each)
        draw = self._from_pass if isinstance(sampler, PassSampler) else self._by_mass
        parts, places = draw(request, count)
        if slicing and slicing.flatten:  # The slices are laid end to end, and may differ in length.
            ends = np.concatenate([part.info[TRUNCATED].reshape(-1) for part in parts])
            places = np.argsort(np.argsort(places[np.cumsum(ends) - ends], kind="stable"))
        leaves = interleave([part.leaves for part in parts], places)
        batch = parts[0].tree.build(leaves, (len(places),))
        arrays: dict[Any, Array] = interleave([part.info for part in parts], places)
        info = {key: torch.from_numpy(values) for key, values in arrays.items()}
        # In the batch, these two are still as each shard's own buffer gave them.
        annotate(batch, {key: info[key] for key in ("index", "priority_weight") if key in info})
        if "mask" in info:
            name_time(batch)
        return Draw(batch, info, sampler.ran_out)

    def _settings(self, steps_each: int) -> dict[str, Any]:
        sampler, settings = self._sampler, dict[str, Any]()
        if slicing := getattr(sampler, "slicing", None):
            settings = slicing.options() | {"slice_len": steps_each}
            del settings["num_slices"]
        if isinstance(sampler, PrioritizedSampler):
            exponents = {"alpha": sampler.alpha, "beta": sampler.beta, "beta_end": None}
            settings |= exponents | {"eps": sampler.eps}
        return settings | ({"drop_last": False} if isinstance(sampler, PassSampler) else {})

    def _seeded(self, request: DrawRequest) -> DrawRequest:
        return request._replace(seed=int(self._sampler.rng.integers(2**62)))

    # With replacement

    def _by_mass(self, request: DrawRequest, count: int) -> Drawn:
        """Pick each draw's shard in proportion to its total weight, and let that shard draw.

        Then P(row) = P(shard) P(row | shard) = (W_shard / W) (w_row / W_shard) = w_row / W.
        """
        while True:
            masses, owners = self._pick_shards(request, count)
            places = by_shard(owners)
            arguments = {
                shard: (self._seeded(request), len(own), not masses)
                for shard, own in places.items()
            }
            replies = self._shards.ask("draw", arguments)
            # A shard may have been lost or emptied since it was weighed.
            if len(replies) == len(places) and None not in replies.values():
                break
        masses |= {shard: mass for shard, (_, mass) in replies.items()}
        if isinstance(self._sampler, PrioritizedSampler):
            self._sampler.count_sample()
            lowest = min(mass.lowest for mass in masses.values())
            for part, mass in replies.values():
                # The shard measured its weights against its own least likely row.
                factor = np.float32((lowest / mass.lowest) ** request.settings["beta"])
                part.info["priority_weight"] = part.info["priority_weight"] * factor
        return [part for part, _ in replies.values()], np.concatenate(list(places.values()))

    def _pick_shards(self, request: DrawRequest, count: int) -> tuple[dict[int, Mass], Array]:
        """Return the shards' masses and each draw's shard.

        With no masses there was no choice, and the one shard must draw or say why it cannot.
        """
        survivors = self._shards.survivors()
        if len(survivors) == 1:
            return {}, np.full(count, survivors[0])
        masses: dict[int, Mass] = self._shards.ask_all("mass", request)
        totals = np.array([mass.total for mass in masses.values()], np.float64)
        if not totals.any():
            statuses = self._shards.ask_all("status")
            return {}, np.full(count, max(statuses, key=lambda shard: statuses[shard].length))
        return masses, self._sampler.rng.choice(list(masses), count, p=totals / totals.sum())

    # In passes

    def _from_pass(self, request: DrawRequest, count: int) -> Drawn:
        parts, places = self._next_of_pass(request, count)
        while len(places) < (count if self._sampler.drop_last else 1):
            self._begin_pass(request, count)
            parts, places = self._next_of_pass(request, count)
        self._sampler.end_batch(count)
        return parts, places

    def _begin_pass(self, request: DrawRequest, count: int) -> None:
        replies = self._shards.ask_all("candidates", request)
        indices, stamps, appended = zip(*replies.values(), strict=True)
        self.pass_began = dict(zip(replies, appended, strict=True))
        if not any(appended):
            raise nothing_to_sample()
        oldest_first = np.concatenate(indices)[np.argsort(np.concatenate(stamps), kind="stable")]
        if not len(oldest_first):
            raise self._sampler.slicing.too_short(request.steps_each)
        self._sampler.start_pass(oldest_first, count)

    def _next_of_pass(self, request: DrawRequest, count: int) -> Drawn:
        """Draw the next in line, and skip any that has been lost or overwritten since."""
        shards, sampler = self._shards, self._sampler
        parts, turns, taken = [], np.zeros(0, np.int64), 0
        while len(turns) < count and len(index := sampler.take(count - len(turns))):
            owners, slots = from_index(index, len(shards))
            places = by_shard(owners)
            arguments = {
                shard: (self._seeded(request), slots[own], self.pass_began.get(shard, 0))
                for shard, own in places.items()
            }
            replies = shards.ask("draw_lined_up", arguments)
            for shard, reply in replies.items():
                if reply is not None:
                    part, usable = reply
                    parts.append(part)
                    turns = np.append(turns, taken + places[shard][usable])
            taken += len(index)
            if lost := list(places.keys() - replies.keys()):
                owners, _ = from_index(sampler.pending, len(shards))
                sampler.pending = sampler.pending[~np.isin(owners, lost)]
        return parts, np.argsort(np.argsort(turns))
