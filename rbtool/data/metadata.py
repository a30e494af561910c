"""What travels with data: its spaces, its environment and how it was made."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from rbtool.data import values
from rbtool.data.spaces import Space, space_from_json, space_to_json


@dataclass(frozen=True)
class EnvRecipe:
    """How to make an environment again."""

    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: list[dict[str, Any]] = field(default_factory=list)
    """Innermost first: each a `_target_` and its arguments."""
    vector: str | None = None
    """Either "native" or "envpool", whose observations may differ from the plain environment's."""

    def to_json(self) -> Any:
        return values.to_json(asdict(self))

    @classmethod
    def from_json(cls, entry: Any) -> Self:
        recipe = values.from_json(entry)
        wrappers = [dict(wrapper) for wrapper in recipe.get("wrappers", ())]
        return cls(str(recipe["id"]), dict(recipe["kwargs"]), wrappers, recipe.get("vector"))

    def __str__(self) -> str:
        details = [f"{name}={value}" for name, value in self.kwargs.items()]
        details += [str(wrapper.get("_target_")).rpartition(".")[2] for wrapper in self.wrappers]
        details += [self.vector] if self.vector else []
        return f"{self.id} ({', '.join(details)})" if details else self.id


@dataclass
class Metadata:
    """Each field is None or empty where nothing was recorded. None of it is inferred."""

    observation_space: Space | None = None
    action_space: Space | None = None
    env: EnvRecipe | None = None
    provenance: list[dict[str, Any]] = field(default_factory=list)
    """One entry for each run that added rows, with its config."""

    def to_json(self) -> dict[str, Any]:
        observations, actions = self.observation_space, self.action_space
        return {
            "observation_space": None if observations is None else space_to_json(observations),
            "action_space": None if actions is None else space_to_json(actions),
            "env": self.env and self.env.to_json(),
            "provenance": values.to_json(self.provenance),
        }

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        return cls(
            entry["observation_space"] and space_from_json(entry["observation_space"]),
            entry["action_space"] and space_from_json(entry["action_space"]),
            entry["env"] and EnvRecipe.from_json(entry["env"]),
            list(values.from_json(entry["provenance"])),
        )
