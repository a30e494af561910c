"""Transforms for rows being written."""

from typing import Any

from rbtool.transforms.base import Transform
from rbtool.transforms.compose import Function, as_transform


class OnWrite(Transform):
    """Runs a transform on the way in, and its inverse on the way out."""

    def __init__(self, transform: Function) -> None:
        super().__init__()
        self.transform = as_transform(transform)

    def __call__(self, data: Any) -> Any:
        return self.transform.inv(data)

    @property
    def has_inverse(self) -> bool:
        return True

    def inv(self, data: Any) -> Any:
        return self.transform(data)

    def state_dict(self) -> dict[str, Any]:
        return self.transform.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self.transform.load_state_dict(state_dict)

    def forget(self) -> None:
        self.transform.forget()

    def __repr__(self) -> str:
        return f"OnWrite({self.transform!r})"
