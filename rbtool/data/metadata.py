"""What travels with data: its spaces, its environment and how it was made.

`Metadata` is the whole record, and `EnvRecipe` says how to make its environment again. A config
may take a value from an environment variable, which can be a secret. What is saved in its place is
a reference such as `${oc.env:KEY}`, and the functions at the end find and replace such values.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, NotRequired, Self, TypeAlias

from typing_extensions import TypedDict

from rbtool.data import values
from rbtool.data.action_parts import ActionLabels
from rbtool.data.damage import before_saving, decoding, expect, expect_shallow
from rbtool.data.given import is_missing, short_name
from rbtool.data.spaces import Space, expect_space, space_from_json, space_to_json
from rbtool.errors import InputError
from rbtool.options import Finite, Wanted
from rbtool.wording import argument

Place: TypeAlias = tuple[Any, ...]
"""The keys and list positions that lead to a value in a config."""

READS_A_VARIABLE = "${oc.env:"
NAMES = ("observation_names", "observation_labels", "action_names", "action_labels")
_SPACES = ("observation_space", "action_space")
ReferenceScores: TypeAlias = Annotated[
    Sequence[Finite],
    Wanted("two different finite numbers", lambda pair: len(pair) == 2 and pair[0] != pair[1]),
]
ObservationLabels: TypeAlias = dict[str, list[str]]
ClockPart: TypeAlias = Literal["hour", "weekday", "season"]


class Clock(TypedDict):
    """The parts of the local time that end an observation, and how the log wrote its times."""

    parts: list[ClockPart]
    columns: list[str]
    """The time's column, or those of a date and a time of day."""
    zone: str | None
    format: str | None
    day_first: bool | None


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
    action_labels: ActionLabels | None
    observation_labels: NotRequired[ObservationLabels | None]
    clock: NotRequired[Clock | None]
    reference_scores: ReferenceScores | None


@dataclass(frozen=True, repr=False)
class EnvRecipe:
    """How to make an environment again."""

    id: str
    """A Gymnasium id, or the name of an environment or a factory that was `Given` in Python."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: list[dict[str, Any]] = field(default_factory=list)
    """Each wrapper's `_target_` and its arguments, the innermost first."""
    vector: str | None = None
    """The vector simulator, such as "envpool". Its observations may differ from the plain ones."""
    references: dict[Place, str] = field(default_factory=dict, compare=False)
    """What is saved and shown in place of each value that an environment variable gave."""

    def entries(self) -> dict[str, Any]:
        """Return the keys of a config's `env`, with their real values."""
        names = (one.name for one in fields(self) if one.name != "references")
        return {name: getattr(self, name) for name in names}

    def saved_entries(self) -> dict[str, Any]:
        """Return the keys of a config's `env`, with references in place of variables' values."""
        return dict(replaced(self.entries() | {"id": str(self.id)}, self.references))

    def unread_references(self) -> dict[Place, str]:
        """Return the references that came with a file, and whose values are not filled in."""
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
                f"variables unasked. If you trust it, pass {argument('trust', True)} to train or "
                f"evaluate. Elsewhere, give the value yourself, as with {override}."
            )

    def require_given(self, owner: str) -> None:
        """Refuse a recipe from a file whose environment was an object, which no file holds."""
        if is_missing(self.id):
            raise InputError(
                f"{owner} had its environment, {short_name(self.id)}, from Python, and no file "
                "holds code. Pass it again in Python as env=..., or name a registered one."
            )

    def is_same_task(self, other: "EnvRecipe") -> bool:
        """Return whether the two differ at most in the module that registers their Gymnasium id.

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
    """What was recorded about some data. Nothing is inferred, so a field may be None or empty."""

    observation_space: Space | None = None
    action_space: Space | None = None
    env: EnvRecipe | None = None
    provenance: list[dict[str, Any]] = field(default_factory=list)
    """One entry for each run that added rows, with its config, and for each conversion."""
    observation_names: list[str] | None = None
    """What each value of a flat observation is called, such as a log's columns."""
    action_names: list[str] | None = None
    action_labels: ActionLabels | None = None
    """What each discrete action is called, in the order of the space. A Dict has a list for each
    part that has labels."""
    reference_scores: list[float] | None = None
    """The returns that normalise to 0 and to 100."""
    observation_labels: ObservationLabels | None = None
    """The labels of each of `observation_names` that is a category."""
    clock: Clock | None = None

    @classmethod
    def of_names(cls, entries: Mapping[str, Any]) -> Self:
        """Return metadata that holds only the names, labels and clock that are among `entries`."""
        names: dict[str, Any] = {name: _texts(entries.get(name)) for name in NAMES}
        return cls(**names, clock=entries.get("clock"))

    def names(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in NAMES}

    def other_names_than(self, other: "Metadata") -> str | None:
        """Return the first kind of names that both have and that differ, in words, or None."""
        theirs = other.names()
        for kind, own in self.names().items():
            if own and theirs[kind] not in (None, own):
                return kind.replace("_", " ")
        return None

    def to_json(self) -> dict[str, Any]:
        """Return the form to save, and refuse metadata that `from_json` could not read back."""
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
        """Return the metadata as strict JSON, without the checks that saving needs."""
        observations, actions = self.observation_space, self.action_space
        return {
            "observation_space": None if observations is None else space_to_json(observations),
            "action_space": None if actions is None else space_to_json(actions),
            "env": self.env and self.env.to_json(),
            "provenance": values.to_json(list(self.provenance)),
            **{name: _texts(names) for name, names in self.names().items()},
            "clock": self.clock,
            "reference_scores": _listed(float, self.reference_scores),
        }

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        """Return the metadata that a saved entry holds, or raise `MalformedError`."""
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
            **{name: _texts(entry.get(name)) for name in NAMES},
            clock=entry.get("clock"),
            reference_scores=_listed(float, entry["reference_scores"]),
        )


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Yield each value inside nested dicts and lists, with its place."""
    if not isinstance(value, Mapping | list | tuple):
        yield place, value
        return
    for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from leaves(inner, (*place, key))


def replaced(value: Any, replacements: Mapping[Place, Any], place: Place = ()) -> Any:
    """Copy nested dicts and lists, with other values at some places."""
    if place in replacements:
        return replacements[place]
    if isinstance(value, Mapping):
        return {key: replaced(inner, replacements, (*place, key)) for key, inner in value.items()}
    if type(value) in (list, tuple):
        members = (replaced(inner, replacements, (*place, at)) for at, inner in enumerate(value))
        return type(value)(members)
    return value


def key_at(place: Place) -> str:
    """Return the place as an override would name it, such as `env.wrappers.0.token`."""
    return ".".join(map(str, place))


def variables_in(reference: str) -> list[str]:
    """Return the names of the environment variables that a reference reads."""
    return re.findall(r"\$\{oc\.env:['\"]?([^'\",}]+)", reference)


def _texts(names: Any) -> Any:
    """Return names as a plain list, or as one for each category or part of an action."""
    if isinstance(names, Mapping):
        return {str(part): _listed(str, own) for part, own in names.items()}
    return _listed(str, names)


def _listed(kind: type, entries: Any) -> Any:
    return None if entries is None else [kind(entry) for entry in entries]
