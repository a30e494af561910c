"""Sharing a sample out among the shards, so that it is drawn as from one buffer.

The learner's sampler keeps all that a draw moves on: the random state, beta and the pass. The
shards' samplers are told of it with each request.
"""

from typing import Any

import numpy as np

from rbtool.buffers.base import Draw, Rewind
from rbtool.buffers.samplers.base import Mass, nothing_to_sample
from rbtool.buffers.samplers.passes import PassSampler
from rbtool.buffers.samplers.prioritized import PrioritizedSampler
from rbtool.data.steps import Array
from rbtool.distributed.actors import Shards
from rbtool.distributed.indices import by_shard, from_index, to_index
from rbtool.distributed.pieces import Piece, join_sample
from rbtool.distributed.shard import DrawRequest
from rbtool.errors import require_count

Drawn = tuple[list[Piece], Array]
"""Pieces of a sample, and the place in it of each of their rows or slices."""


class Drawer:
    def __init__(self, shards: Shards, sampler: Any) -> None:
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
        require_count("batch_size", batch_size)
        sampler, slicing = self._sampler, getattr(self._sampler, "slicing", None)
        count, steps_each = slicing.shape(int(batch_size)) if slicing else (int(batch_size), 1)
        request = DrawRequest(self._settings(steps_each), steps_each)
        draw = self._from_pass if isinstance(sampler, PassSampler) else self._by_mass
        pieces, places = draw(request, count)
        batch, info = join_sample(pieces, places, bool(slicing and slicing.flatten))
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
        """P(row) = P(shard) P(row | shard) = (W_shard / W) (w_row / W_shard) = w_row / W."""
        while True:
            masses, owners, insist = self._choose_shards(request, count)
            places = by_shard(owners)
            replies = self._shards.ask(
                "draw", {k: (self._seeded(request), len(own), insist) for k, own in places.items()}
            )
            # Or a shard has been lost or has run dry since it was weighed.
            if len(replies) == len(places) and None not in replies.values():
                break
        masses |= {shard: mass for shard, (_, mass) in replies.items()}
        lowest = min(mass.lowest for mass in masses.values())
        for shard, (piece, mass) in replies.items():
            piece.name_shard(shard, len(self._shards))
            if "priority_weight" in piece.info:
                # The shard measured its weights against its own least likely row.
                piece.scale_weights((lowest / mass.lowest) ** request.settings["beta"])
        if isinstance(self._sampler, PrioritizedSampler):
            self._sampler.count_sample()
        return [piece for piece, _ in replies.values()], np.concatenate(list(places.values()))

    def _choose_shards(
        self, request: DrawRequest, count: int
    ) -> tuple[dict[int, Mass], Array, bool]:
        """The masses, each draw's shard, and whether that one is to draw or say why it cannot."""
        survivors = self._shards.survivors()
        if len(survivors) == 1:
            return {}, np.full(count, survivors[0]), True
        masses: dict[int, Mass] = self._shards.ask_all("mass", request)
        totals = np.array([mass.total for mass in masses.values()], np.float64)
        if not totals.any():
            statuses = self._shards.ask_all("status")
            return {}, np.full(count, max(statuses, key=lambda k: statuses[k].length)), True
        return masses, self._sampler.rng.choice(list(masses), count, p=totals / totals.sum()), False

    # In passes

    def _from_pass(self, request: DrawRequest, count: int) -> Drawn:
        sampler = self._sampler
        pieces, places = self._next_of_pass(request, count)
        while len(places) < (count if sampler.drop_last else 1):
            self._begin_pass(request, count)
            pieces, places = self._next_of_pass(request, count)
        sampler.end_batch(count)
        return pieces, places

    def _begin_pass(self, request: DrawRequest, count: int) -> None:
        replies, sampler = self._shards.ask_all("candidates", request), self._sampler
        index = [to_index(k, slots, len(self._shards)) for k, (slots, _, _) in replies.items()]
        stamps = np.concatenate([stamps for _, stamps, _ in replies.values()])
        self.pass_began = {shard: appended for shard, (_, _, appended) in replies.items()}
        if not any(self.pass_began.values()):
            raise nothing_to_sample()
        if not len(stamps):
            raise sampler.slicing.too_short(request.steps_each)
        oldest_first = np.concatenate(index)[np.argsort(stamps, kind="stable")]
        sampler.start_pass(oldest_first, count)

    def _next_of_pass(self, request: DrawRequest, count: int) -> Drawn:
        """What has been lost or overwritten is skipped, and the next in line takes its place."""
        shards, sampler = self._shards, self._sampler
        pieces, turns, taken = [], np.zeros(0, np.int64), 0
        while len(turns) < count and len(index := sampler.take(count - len(turns))):
            owners, slots = from_index(index, len(shards))
            places = by_shard(owners)
            arguments = {
                shard: (self._seeded(request), slots[own], self.pass_began.get(shard, 0))
                for shard, own in places.items()
            }
            replies = shards.ask("draw_lined_up", arguments)
            for shard, (piece, usable) in ((k, one) for k, one in replies.items() if one):
                piece.name_shard(shard, len(shards))
                pieces.append(piece)
                turns = np.append(turns, taken + places[shard][usable])
            taken += len(index)
            if gone := list(places.keys() - replies.keys()):
                sampler.pending = sampler.pending[
                    ~np.isin(from_index(sampler.pending, len(shards))[0], gone)
                ]
        return pieces, np.argsort(np.argsort(turns))
