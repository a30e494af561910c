"""What a loss function returns."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Loss:
    total: Tensor
    """The scalar that is minimised."""
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """Scalars to log, by name. A critic loss may add `td_error`, [B], for prioritized replay."""
