"""What travels with data: its spaces, its environment and how it was made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, NotRequired, Self, TypeAlias

from typing_extensions import TypedDict

from rbtool.data import values
from rbtool.data.damage import before_saving, decoding, expect, expect_shallow
from rbtool.data.spaces import Space, expect_space, space_from_json, space_to_json
from rbtool.data.values import READS_A_VARIABLE, Place, key_at, leaves, replaced
from rbtool.errors import InputError
from rbtool.options import Finite, Wanted

NAMES = ("observation_names", "action_names", "action_labels")
_SPACES = ("observation_space", "action_space")
ReferenceScores: TypeAlias = Annotated[
    Sequence[Finite],
    Wanted("two different finite numbers", lambda pair: len(pair) == 2 and pair[0] != pair[1]),
]


class _RecipeEntry(TypedDict):
    id: str
    kwargs: dict[str, Any]
    wrappers: NotRequired[Sequence[dict[str, Any]]]
    vector: NotRequired[str | None]


class _MetadataEntry(TypedDict):
    observation_space: dict[str, Any] | None
    action_space: dict[str, Any] | None
    env: dict[str, Any] | None
    observation_names: list[str] | None
    action_names: list[str] | None
    action_labels: list[str] | None
    reference_scores: ReferenceScores | None


@dataclass(frozen=True, repr=False)
class EnvRecipe:
    """How to make an environment again."""

    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: list[dict[str, Any]] = field(default_factory=list)
    """Innermost first: each a `_target_` and its arguments."""
    vector: str | None = None
    """Either "native" or "envpool", whose observations may differ from the plain environment's."""
    references: dict[Place, str] = field(default_factory=dict, compare=False)
    """What is saved and shown in place of each value that an environment variable gave."""

    def entries(self) -> dict[str, Any]:
        """The keys of a config's `env`, with their real values."""
        names = (one.name for one in fields(self) if one.name != "references")
        return {name: getattr(self, name) for name in names}

    def saved_entries(self) -> dict[str, Any]:
        """The keys of a config's `env`, with references in place of variables' values."""
        return dict(replaced(self.entries(), self.references))

    def unread_references(self) -> dict[Place, str]:
        """The references that came with a file, and whose values have not been filled in."""
        return {
            place: text
            for place, text in leaves(self.entries())
            if isinstance(text, str) and READS_A_VARIABLE in text and place not in self.references
        }

    def require_variables_read(self, owner: str = "The recorded environment") -> None:
        """Refuse a recipe from a file whose environment variables the user has not let it read."""
        for place, text in self.unread_references().items():
            key = key_at(("env", *place))
            override = "env.wrappers" if place[0] == "wrappers" else f"'{key}={text}'"
            raise InputError(
                f"{owner} takes {key} from {text}, and a file never reads your environment "
                "variables unasked. If you trust it, pass --trust to train or evaluate. Elsewhere, "
                f"give the value yourself, as with {override}."
            )

    def is_same_task(self, other: "EnvRecipe") -> bool:
        """Whether the two differ at most in the module that registers their Gymnasium id.

        A recipe also matches its saved form, which has references in place of some values.
        """

        def task(entries: dict[str, Any]) -> dict[str, Any]:
            if entries["vector"] == "brax":  # There, the module defines the task.
                return entries
            return entries | {"id": entries["id"].rpartition(":")[2]}

        forms = (EnvRecipe.entries, EnvRecipe.saved_entries)
        return any(task(form(self)) == task(form(other)) for form in forms)

    def to_json(self) -> Any:
        return values.to_json(self.saved_entries())

    @classmethod
    def from_json(cls, entry: Any) -> Self:
        with decoding("env"):
            recipe = values.from_json(entry)
        expect(recipe, _RecipeEntry, "env")
        wrappers = [dict(wrapper) for wrapper in recipe.get("wrappers", ())]
        return cls(recipe["id"], recipe["kwargs"], wrappers, recipe.get("vector"))

    def __str__(self) -> str:
        shown = EnvRecipe(**self.saved_entries())
        details = [f"{name}={value}" for name, value in shown.kwargs.items()]
        details += [str(wrapper.get("_target_")).rpartition(".")[2] for wrapper in shown.wrappers]
        details += [shown.vector] if shown.vector else []
        return f"{shown.id} ({', '.join(details)})" if details else shown.id

    def __repr__(self) -> str:
        entries = ", ".join(f"{name}={value!r}" for name, value in self.saved_entries().items())
        return f"EnvRecipe({entries})"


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
            expect(entry, _MetadataEntry, "metadata")
            expect(self.provenance, Sequence[dict[Any, Any]], "metadata.provenance")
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
        expect(entry, _MetadataEntry, "metadata")
        with decoding("metadata"):
            observations, actions = (
                None if entry[name] is None else space_from_json(entry[name]) for name in _SPACES
            )
            provenance = values.from_json(entry["provenance"])
        expect(provenance, Sequence[dict[Any, Any]], "metadata.provenance")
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
