"""A batch at fixed addresses on a GPU, which is where a CUDA graph reads it."""

from collections.abc import Mapping
from itertools import accumulate, cycle
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

# As torch aligns its own allocations, so that the same kernels are chosen.
ALIGNMENT = 512


class StagedBatch:
    """Holds one batch after another, all with the shapes and dtypes of `like`.

    The tensors share one block, so a batch crosses from the host in a single copy.
    """

    def __init__(self, like: Mapping[Any, Tensor], shape: torch.Size, device: torch.device) -> None:
        sizes = (-(-leaf.nbytes // ALIGNMENT) * ALIGNMENT for leaf in like.values())
        *starts, size = accumulate(sizes, initial=0)

        def views(block: Tensor) -> list[Tensor]:
            return [
                block[start : start + leaf.nbytes].view(leaf.dtype).view(leaf.shape)
                for start, leaf in zip(starts, like.values(), strict=True)
            ]

        self._block = torch.empty(size, dtype=torch.uint8, device=device)
        self._leaves = views(self._block)
        self.batch = TensorDict(dict(zip(like, self._leaves, strict=True)), shape, device=device)
        # The host fills one while the other waits its turn, and so is never far ahead of the GPU.
        pinned = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
        self._trays = cycle([(block, views(block), torch.cuda.Event()) for block in pinned])

    @torch.no_grad()
    def fill(self, leaves: list[Tensor]) -> None:
        if not all(leaf.is_cpu for leaf in leaves):
            torch._foreach_copy_(self._leaves, leaves)
            return
        block, views, sent = next(self._trays)
        sent.synchronize()
        torch._foreach_copy_(views, leaves)
        self._block.copy_(block, non_blocking=True)
        sent.record()
