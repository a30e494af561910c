"""What travels with data: its spaces, its environment and how it was made."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from rbtool.data import values
from rbtool.data.expecting import (
    FINITE,
    Each,
    IfPresent,
    Rule,
    before_saving,
    decoding,
    expect,
    expect_shallow,
)
from rbtool.data.space_json import expect_space, space_from_json, space_to_json
from rbtool.data.spaces import Space

NAMES = ("observation_names", "action_names", "action_labels")
_SPACES = ("observation_space", "action_space")
REFERENCE_SCORES = Rule(
    "two different finite numbers",
    lambda pair: (
        type(pair) in (list, tuple)
        and len(pair) == 2
        and all(map(FINITE.holds, pair))
        and pair[0] != pair[1]
    ),
)
_RECIPE = {
    "id": str,
    "kwargs": Each(object),
    "wrappers": IfPresent([Each(object)]),
    "vector": IfPresent((str, None)),
}
_METADATA = {
    **dict.fromkeys(_SPACES, (dict, None)),
    "env": (dict, None),
    **dict.fromkeys(NAMES, ([str], None)),
    "reference_scores": (REFERENCE_SCORES, None),
}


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
        with decoding("env"):
            recipe = values.from_json(entry)
        expect(recipe, _RECIPE, "env")
        wrappers = [dict(wrapper) for wrapper in recipe.get("wrappers", ())]
        return cls(recipe["id"], recipe["kwargs"], wrappers, recipe.get("vector"))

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
    """One entry for each run that added rows, with its config, and for each conversion."""
    observation_names: list[str] | None = None
    """What each value of a flat observation is called, such as a log's columns."""
    action_names: list[str] | None = None
    action_labels: list[str] | None = None
    """What each discrete action is called, from the space's first on."""
    reference_scores: list[float] | None = None
    """The returns that normalise to 0 and to 100."""

    @classmethod
    def of_names(cls, entries: Mapping[str, Any]) -> Self:
        """With only the names that are among `entries`."""
        names: dict[str, Any] = {name: _listed(str, entries.get(name)) for name in NAMES}
        return cls(**names)

    def names(self) -> dict[str, list[str] | None]:
        return {name: getattr(self, name) for name in NAMES}

    def other_names_than(self, other: "Metadata") -> str | None:
        """The kind of names that both have, and that differ, if there is one."""
        theirs = other.names()
        differing = (k for k, own in self.names().items() if own and theirs[k] not in (None, own))
        return next((kind.replace("_", " ") for kind in differing), None)

    def to_json(self) -> dict[str, Any]:
        """For saving: it refuses what `from_json` would."""
        entry = self.described()
        with before_saving("The metadata"):
            expect_shallow(entry)
            expect(entry, _METADATA, "metadata")
            expect(self.provenance, [dict], "metadata.provenance")
            for name in _SPACES:
                if entry[name] is not None:
                    expect_space(entry[name])
            if entry["env"] is not None:
                EnvRecipe.from_json(entry["env"])
        return entry

    def described(self) -> dict[str, Any]:
        """As strict JSON."""
        observations, actions = self.observation_space, self.action_space
        return {
            "observation_space": None if observations is None else space_to_json(observations),
            "action_space": None if actions is None else space_to_json(actions),
            "env": self.env and self.env.to_json(),
            "provenance": values.to_json(list(self.provenance)),
            **{name: _listed(str, names) for name, names in self.names().items()},
            "reference_scores": _listed(float, self.reference_scores),
        }

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        """Raises `MalformedError`."""
        expect_shallow(entry)
        expect(entry, _METADATA, "metadata")
        with decoding("metadata"):
            observations, actions = (
                None if entry[name] is None else space_from_json(entry[name]) for name in _SPACES
            )
            provenance = values.from_json(entry["provenance"])
        expect(provenance, [dict], "metadata.provenance")
        return cls(
            observations,
            actions,
            None if entry["env"] is None else EnvRecipe.from_json(entry["env"]),
            list(provenance),
            **{name: _listed(str, entry[name]) for name in NAMES},
            reference_scores=_listed(float, entry["reference_scores"]),
        )


def _listed(kind: type, entries: Any) -> Any:
    return None if entries is None else [kind(entry) for entry in entries]
