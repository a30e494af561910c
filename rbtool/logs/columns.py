"""Which column is what: as the schema says, and otherwise by the usual names.

This file has the usual names, then `LogColumns`, which gives a header's columns their roles and
can write them out as a schema, and then the tests of single names.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import product
from typing import Any

import yaml

from rbtool.data.dataset import Problem
from rbtool.errors import InputError
from rbtool.logs.causes import not_an_input_error
from rbtool.logs.cells import numeric_columns
from rbtool.logs.filters import RowFilter, columns_of
from rbtool.logs.formula import Formula
from rbtool.logs.names import Header, bare_key, in_vector_order, name_key
from rbtool.logs.schema import (
    CHANCE_KEYS,
    ActionSchema,
    Schema,
    SourceSchema,
    TimeSchema,
    UnnamedColumnsError,
)
from rbtool.logs.table import Table
from rbtool.wording import counted, printable, quoted_list, shown

# The usual names are regular expressions over `bare_key`s. An earlier one wins over a later one.
_OBSERVATIONS = ("observations?", "obs", "states?", "s", "o")
_NEXT = r"(next|new)_?"
_VECTORS = {
    "action_mask": ("action_?masks?", "masks?(?=_?[0-9])", "legal_?actions?_?mask"),
    "next_action_mask": (f"{_NEXT}action_?masks?", f"{_NEXT}masks?(?=_?[0-9])"),
    "next_observation": (
        *(f"{_NEXT}{name}" for name in _OBSERVATIONS),
        *(f"{name}_?(next|prime|tp1)" for name in _OBSERVATIONS),
        "successors?",
    ),
    "observation": _OBSERVATIONS,
    "action": ("actions?", "acts?", "a", "u"),
}
_EPISODE = "(collector_)?(episode|eps?|traj|trajectory)s?_?(ids?|idx|index|num|number|no)?"
_SCALARS = {
    "reward": ("(next_)?rewards?(_next)?", "rews?", "r(_next)?"),
    "terminated": ("(next_|is_?)?(terminated|terminals?|terminations?)", "term"),
    "truncated": ("(next_|is_?)?(truncated|truncations?|time_?outs?)", "trunc", ".*_truncated"),
    "done": ("(next_|is_?)?dones?", "episode_?(end|done)s?", "is_?last", "d"),
    "not_done": ("(next_|is_?)?no[tn]_?(dones?|terminals?|terminated)",),
    "next_missing": ("next_missing",),
    "episode": (_EPISODE, "(rollout|run|session|trial)_?(ids?)?"),
    "stream": ("(env|worker)_?(ids?|idx|index)?",),
    "time": ("time_?stamps?(_[a-z]+)?", "date_?time(_[a-z]+)?", "ts", "time", "date"),
}
_ANY_USUAL_NAME = re.compile(
    "|".join(
        [
            *(rf"{one}(_?\d+)*" for names in _VECTORS.values() for one in names),
            *(rf"({_NEXT})?{one}_.*" for one in (*_OBSERVATIONS[:3], "actions?")),
            *(one for names in _SCALARS.values() for one in names),
        ]
    )
)
_NOT_AN_ACTION = re.compile(r"mask|prob|log_?p|logit|name|label|space|dist|value|next|prev")
_PROPENSITY = re.compile(r"propensit|p_?score|(^|_)prob(s|a|ability)?($|_)")

QUALITY_OR_MODE = re.compile(r"qual|status|(^|_)(mode|auto|man|manual)($|_)")
"""The keys of columns that may say which rows to leave out."""

_ROW_NUMBER = re.compile(r"|unnamed_\d+|index(_level_0)?|idx|id|row|i|n")
_STEP = re.compile(
    r"t|((ep|episode)_?)?((time_?)?steps?|frame)_?(id|idx|index|count|num|number|no)?"
)
_STEP_WORD = re.compile(r"steps?($|_)")
_COUNTDOWN = re.compile(r"remain|(^|_)(left|rem|to|togo|until|till|before|budget)($|_)")
_ID = re.compile(r"(?i:(.*[\W_])?(uu|gu)?id)|.*[a-z]I[dD]")
_UNIT_OF_WORK = re.compile(
    r"(game|match|round|patient|subject|participant|user|customer|batch|lot|trip|flight|demo|"
    r"demonstration|sequence|experiment)_?(id|idx|index|num|number|no|name)?"
)

_NEXT_PART = re.compile(rf"^{_NEXT}|_(next|prime)(?=$|_)")
_AT_T = re.compile(r"(?i)[ _(\[{]+t[)\]}]*(?=$|_)")
_AT_T_PLUS_1 = re.compile(r"(?i)[ _(\[{]+t ?(\+|p|_?plus_?) ?1[)\]}]*(?=$|_)")
_SHORT_SUCCESSORS = (
    r"(?P<name>s|o|obs|states?|observations?)(p|prime|2(?!\d)|_new|_after)(?P<rest>(_?\d+)*|_.*)",
    r"n_?(?P<name>s|obs|states?)(?P<rest>(_?\d+)*)",
)

_STEP_FIELDS = {"observation", "action", "action_mask", "next", "collector", "timestamp"}
_NO_INPUTS = {
    "action": "action",
    "reward": "reward",
    "propensity": "propensity",
    "planned_action": "planned action",
    **dict.fromkeys(("action_mask", "next_action_mask"), "action mask"),
    **dict.fromkeys(("terminated", "truncated", "done", "not_done", "next_missing"), "end flag"),
}
"""The roles that rule out being an outside input, each with its name in a message."""
_EXAMPLES = {
    "action": "action: [valve]",
    "observation": "observation: [temp, flow]",
    "episode": "episode: machine",
    "time": "time: {column: ts}",
    "action_mask": "action_mask: mask_*",
}
_KEYS_WITHOUT_COLUMNS = (
    *("clock", "limits", "missing", "time_limit", "ends", "shift_flags", "reset_rows"),
    *("decimal", "encoding", "axes", "effects", "long", "file", "sheet", "where", "join"),
)


@dataclass
class Roles:
    """The columns of each role, as the first file names them."""

    observation: list[str] = field(default_factory=list)
    next_observation: list[str] = field(default_factory=list)
    action: list[str] = field(default_factory=list)
    action_mask: list[str] = field(default_factory=list)
    next_action_mask: list[str] = field(default_factory=list)
    reward: list[str] = field(default_factory=list)
    """The reward's column. There is none where a formula computes the reward."""
    inputs: list[str] = field(default_factory=list)
    """The outside inputs. Once the observation is settled, only those that it lacks."""
    propensity: list[str] = field(default_factory=list)
    planned_action: list[str] = field(default_factory=list)
    terminated: list[str] = field(default_factory=list)
    truncated: list[str] = field(default_factory=list)
    done: list[str] = field(default_factory=list)
    not_done: list[str] = field(default_factory=list)
    step: list[str] = field(default_factory=list)
    """The step counter. Until the values have been seen, every column that is named like one."""
    next_missing: list[str] = field(default_factory=list)
    """The step layout's flag of a lost successor, which no schema names."""
    episode: list[str] = field(default_factory=list)
    time: list[str] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)

    def by_name(self) -> dict[str, list[str]]:
        """Return the roles that have columns."""
        return {one.name: names for one in fields(self) if (names := getattr(self, one.name))}


class LogColumns:
    """The roles of a header's columns.

    Names settle most roles at once. A name only suggests a step counter, an id such as `mdp_id`
    or a successor such as `s1`, and later stages confirm those from their values.

    Args:
        signals: The columns that a long table has readings of, and not a cell in each row.
        foreign: The columns of other sources. Their names suggest no role.
    """

    def __init__(
        self,
        header: Header,
        schema: Schema,
        signals: Collection[str] = (),
        foreign: Collection[str] = (),
    ) -> None:
        self.header, self.schema, self.roles = header, schema, Roles()
        self._signals, self.foreign = signals, set(foreign)
        self.own_names: dict[str, str] = {}
        """What a joined source's own tables call its columns."""
        self.filter = RowFilter()
        self.spent: set[str] = set()
        """The columns that have no role, but serve a filter or a join."""
        self.ignored = header.require("ignore", schema.ignore)
        self.formula: Formula | None = None
        self.action_keys: dict[str, str | None] = {}
        """For each column of the action that the schema describes, its key in `schema.action`."""
        self.categories: dict[str, tuple[str, ...]] = {}
        """The columns that the schema calls categories, each with any labels that it gives."""
        self.possible_ids: list[str] = []
        """Until the values have been seen, the columns that may tell episodes apart."""
        self.guessed: list[str] = []
        """The columns that are observations only because they have no other role."""
        self._keys = _column_keys(header.columns)
        self._follow_schema()
        given = set(self.roles.by_name())
        self._recognise_names()
        self._refuse_other_roles_as_inputs()
        self.recognised = [role for role in self.roles.by_name() if role not in given]
        """The roles that the schema did not give."""

    def complete(self, tables: Sequence[Table], joined_numbers: Callable[[], set[str]]) -> None:
        """Make the choices that depend on all of the log's tables, and refuse what is lacking.

        Args:
            joined_numbers: Finds the `foreign` columns that hold numbers.
        """
        roles, schema = self.roles, self.schema
        self.filter = RowFilter.of_log(schema, tables[0], self.foreign)
        self.spent |= self.filter.row_columns | columns_of(self.filter.of_steps)
        if schema.time or schema.long or schema.join or schema.clock:
            self.require("time")
        for role in ("time", "episode"):
            for name in (name for name in getattr(roles, role) if self._is_held(name)):
                raise InputError(
                    f"The schema's `{role}` names {shown(name)}, which only some rows of "
                    f"{self.header.source} have a value of. Name a column of its own table."
                )
        if roles.next_action_mask:
            self.require("action_mask")
        if not roles.episode:
            names = [name for name in self.unused() if not self._is_held(name)]
            self.possible_ids = _in_every_table(filter(_is_named_like_id, names), tables)
        if not roles.observation:
            numeric = numeric_columns(tables, self.ignored, is_sparse=schema.holds_readings)
            self.observe_the_rest(numeric | joined_numbers())
            self.require("observation")
        if unobserved := [name for name in self.categories if name not in roles.observation]:
            raise InputError(
                f"The schema's `categories` names {quoted_list(unobserved)}, and the observation "
                f"is {quoted_list(roles.observation)}. Add it to `observation`. An action's "
                "choices are given as its `labels`."
            )
        if not roles.step and not schema.holds_readings:
            names = [name for name in self._free() if is_step_counter(name)]
            names = names or list(filter(mentions_steps, self._free() + self.guessed))
            roles.step = _in_every_table(names, tables)
            self.recognised.append("step")

        if schema.holds_readings and roles.next_observation:
            raise InputError(
                f"{self.header.source} has next observations, in "
                f"{quoted_list(roles.next_observation)}, and resampling makes new ones. `ignore` "
                "those columns, or do not resample."
            )
        self._settle_causes()
        taken = _STEP_FIELDS | {"inputs", *CHANCE_KEYS}.intersection(roles.by_name())
        if clash := taken.intersection(roles.keep):
            raise InputError(f"keep names {quoted_list(clash)}, which is a field of every step.")

    def _settle_causes(self) -> None:
        """Refuse a propensity or a plan with another role, and leave observed inputs alone."""
        roles = self.roles
        for key, (role, names) in product(CHANCE_KEYS, roles.by_name().items()):
            both = [name for name in getattr(roles, key) if name in names]
            if both and role not in (key, "keep", "step"):
                raise InputError(
                    f"{shown(both[0])} is both the `{key}` and the `{role}` of "
                    f"{self.header.source}. Give it one role."
                )
        observed = {*roles.observation, *roles.next_observation}
        roles.inputs = [name for name in roles.inputs if name not in observed]

    def _refuse_other_roles_as_inputs(self) -> None:
        terms = [term.column for term in self.formula.terms] if self.formula else []
        roles = self.roles.by_name() | {"reward": [*self.roles.reward, *filter(is_reward, terms)]}
        for name in self.roles.inputs:
            for role, word in _NO_INPUTS.items():
                if name in roles.get(role, ()):
                    raise not_an_input_error(name, word, self.header.source)

    def require(self, role: str) -> None:
        """Refuse a log that has no column for a role, with a draft of the schema that it needs."""
        if not getattr(self.roles, role):
            raise UnnamedColumnsError(
                f"No column of {self.header.source} is named like the {role}. It has "
                f"{quoted_list(self.header.columns, 20)}.",
                f"Name the {role} in a schema file, such as `{_EXAMPLES[role]}`, and pass that as "
                "the schema.",
                self.draft(role),
            )

    def action_entry(self, column: str) -> ActionSchema:
        """Return what the schema says of one of the action's columns, which may be nothing."""
        entries = self.schema.action or {}
        return entries[self.action_keys[column]] if column in self.action_keys else ActionSchema()

    def observed_as(self, column: str) -> str | None:
        """Return the observation's column that this one is, or that it is the successor of."""
        now, after = self.roles.observation, self.roles.next_observation
        if column in after and column not in now and len(now) == len(after):
            return now[after.index(column)]
        return column if column in now else None

    def may_guess_category(self, column: str) -> bool:
        """Tell whether words would make a category of one of the observation's columns."""
        is_chosen = bool(self.schema.observation) or not _is_named_like_id(column)
        return is_chosen and column not in self.categories and column not in self.guessed

    def used(self) -> list[str]:
        """Return all columns that are read."""
        terms = [term.column for term in self.formula.terms] if self.formula else []
        names = [name for names in self.roles.by_name().values() for name in names]
        return list(dict.fromkeys([*names, *terms, *self.possible_ids, *self.categories]))

    def unused(self) -> list[str]:
        taken = {*self.used(), *self.ignored, *self.spent}
        return [name for name in self.header.columns if name not in taken]

    @property
    def names_episodes(self) -> bool:
        """Whether an id is one episode's. A run, an environment or a machine may have many."""
        return any(re.fullmatch(_EPISODE, bare_key(name)) for name in self.roles.episode)

    def observe_the_rest(self, numeric: Collection[str]) -> None:
        """Observe the categories, and every numeric column that has no role and is no counter."""
        taken = {name for names in self.roles.by_name().values() for name in names}
        taken |= {*self.possible_ids, *self.ignored, *filter(is_counter, self.header.columns)}
        wanted = {*numeric} - taken | self.categories.keys() - {*self.roles.action}
        rest = [name for name in self.header.columns if name in wanted]
        successors = set(self._successors(rest))
        self.roles.observation = self.guessed = [name for name in rest if name not in successors]
        self._pair_successors()

    def possible_successors(self) -> list[str]:
        """Return unused columns that add a 1 to each name of the observation, as `s1` to `s`."""
        unused = {self._keys[name]: name for name in self.unused()}
        for suffix in ("1", "_1"):
            keys = [
                re.sub(r"^[a-z]+", rf"\g<0>{suffix}", self._keys[name])
                for name in self.roles.observation
            ]
            if all(key in unused for key in keys):
                return [unused[key] for key in keys]
        return []

    def _follow_schema(self) -> None:
        header, schema, roles = self.header, self.schema, self.roles
        for role in (one.name for one in fields(Roles)):
            if role not in ("action", "reward", "inputs", "time", "next_missing"):
                given = getattr(schema, role) or ()
                setattr(
                    roles, role, header.require(role, [given] if isinstance(given, str) else given)
                )
        if len(roles.propensity) > 1:
            raise InputError(
                f"The schema's `propensity` matches {quoted_list(roles.propensity)}. Name one "
                "column, with the chance of the action that was taken."
            )
        # An input may also be one value of a vector, such as obs[4], which only the cells show.
        roles.inputs = header.require("inputs", filter(header.matching, schema.inputs))
        roles.time = header.require("time", schema.time_keys.column)
        for key in filter(None, schema.action or ()):
            self.action_keys |= dict.fromkeys(header.require("action", [key]), key)
        roles.action = list(self.action_keys)
        for key, labels in (schema.categories or {}).items():
            self.categories |= dict.fromkeys(header.require("categories", [key]), labels)
        if schema.reward is not None:
            # A minus sign, say, makes arithmetic of what would otherwise match a column's name.
            is_name = schema.reward in header.columns or re.fullmatch(r"[\w ]+", schema.reward)
            if is_name and (column := header.find(schema.reward)):
                roles.reward = [column]
            else:
                self.formula = Formula(schema.reward, header)
        if both := [name for name in self.ignored if name in self.used()]:
            raise InputError(
                f"The schema both uses and ignores {quoted_list(both)}. Remove one entry."
            )

    def _recognise_names(self) -> None:
        roles = self.roles
        if not roles.time:
            date, clock = (self._find_scalar([key], in_each_row=True) for key in ("date", "time"))
            time = self._find_scalar(_SCALARS["time"], in_each_row=True)
            roles.time = date + clock if date and clock == time else time
        if not roles.episode:
            stream, episode = (
                self._find_scalar(_SCALARS[role], in_each_row=True)
                for role in ("stream", "episode")
            )
            roles.episode = stream + episode
        if not roles.reward and not self.formula:
            roles.reward = self._find_scalar(_SCALARS["reward"])
        for role in ("terminated", "truncated", "done", "not_done", "next_missing"):
            setattr(roles, role, getattr(roles, role) or self._find_scalar(_SCALARS[role]))
        for role in ("action_mask", "next_action_mask", "action"):
            setattr(roles, role, getattr(roles, role) or self._find_vector(role))
        if None in (self.schema.action or ()):
            self.action_keys = dict.fromkeys(roles.action)
        if not roles.observation:
            roles.observation = self._find_vector("observation")
            self._pair_successors()
            roles.next_observation = roles.next_observation or self._find_vector("next_observation")
        self._pair_successors()

    def _free(self) -> list[str]:
        """Return the columns that can still get a role.

        Keeping a column does not use it up, and nor does naming it as an input. Only an input of
        one letter is set aside, since `d` is then a disturbance and no flag.
        """
        roles = self.roles.by_name()
        letters = [name for name in self.roles.inputs if len(self._keys[name]) == 1]
        roles |= {"keep": [], "inputs": letters}
        taken = {name for names in roles.values() for name in names} | self.foreign
        return [one for one in self.header.columns if one not in taken and one not in self.ignored]

    def _is_held(self, name: str) -> bool:
        return name in self._signals or name in self.foreign

    def _find_scalar(self, patterns: Iterable[str], *, in_each_row: bool = False) -> list[str]:
        """Return the free column that matches the earliest pattern, in a list of one or none."""
        free = [name for name in self._free() if not (in_each_row and self._is_held(name))]
        for pattern in patterns:
            found = [name for name in free if re.fullmatch(pattern, self._keys[name])]
            if len(found) > 1:
                raise InputError(
                    f"{self.header.source} has both {shown(found[0])} and {shown(found[1])}. "
                    "Rename one, or say in a schema which to use."
                )
            if found:
                return found
        return []

    def _find_vector(self, role: str) -> list[str]:
        """Return the free column with a role's usual name, or else those that add a suffix."""
        keys = {name: self._keys[name] for name in self._free()}
        if role == "observation":
            keys = {name: key for name, key in keys.items() if not _NEXT_PART.search(key)}
        for pattern in _VECTORS[role]:
            suffixes = {
                name: key[match.end() :]
                for name, key in keys.items()
                if (match := re.match(rf"{pattern}(?=$|_|\d)", key))
            }
            whole = [name for name, suffix in suffixes.items() if not suffix]
            numbered = [name for name in suffixes if re.fullmatch(r"(_?\d+)+", suffixes[name])]
            if len(pattern.removeprefix(_NEXT)) == 1:  # One letter before a word means nothing.
                found = whole or numbered
            elif role == "action":
                others = [name for name in suffixes if not _NOT_AN_ACTION.search(suffixes[name])]
                found = whole or numbered or others
            else:
                found = whole or list(suffixes)
            if found:
                return in_vector_order(found)
        return []

    def _successors(self, observed: list[str]) -> list[str]:
        """Return the free columns whose names add "next" to the names of these."""
        keys = {name: self._keys[name] for name in self._free()}
        by_key = {_NEXT_PART.sub("", k): name for name, k in keys.items() if _NEXT_PART.search(k)}
        return [by_key[key] for name in observed if (key := self._keys[name]) in by_key]

    def _pair_successors(self) -> None:
        """Put the next observation's columns in the observation's order, if each has its twin."""
        roles = self.roles
        given, roles.next_observation = roles.next_observation, []
        paired = self._successors(roles.observation)
        is_whole = len(paired) == len(roles.observation) and (not given or {*given} == {*paired})
        roles.next_observation = paired if is_whole and paired else given

    def describe(self, tables: Sequence[Table]) -> Iterator[Problem]:
        """Yield the notes that say which columns were guessed, recognised and left unused."""
        if self.guessed:
            message = (
                f"No column is named like an observation, so all other numbers were taken: "
                f"{quoted_list(self.guessed)}. List the right ones as `observation` in a schema."
            )
            yield Problem("guessed_observation", "warning", message)
        if both := [name for name in self.roles.action if name in self.roles.observation]:
            message = (
                f"{quoted_list(both)} is both observed and an action, so in training a policy sees "
                "the action that it is to choose, and learns to repeat it. Take it out of "
                "`observation`. With agent.history, a policy sees its earlier actions."
            )
            yield Problem("deterministic_actions", "warning", message)
        roles = self.roles.by_name()
        if found := [role for role in self.recognised if role in roles and role != "next_missing"]:
            parts = "; ".join(f"{role}: {quoted_list(roles[role], 4)}" for role in found)
            yield Problem("inferred_columns", "info", f"Columns were told by their names. {parts}.")
        unused, known = dict.fromkeys(self.unused()), set(self.header.columns)
        for table in tables[1:]:
            others = [name for name in table.header.columns if name not in known]
            unused |= dict.fromkeys(name for name in others if not self.header.find(name))
        if unused:
            message = (
                f"{counted(len(unused), 'column')} went unused: {quoted_list(unused)}. A schema "
                "can add columns of numbers or words to `observation`, or `keep` or `ignore` them. "
                "List those that the actions do not change, such as the weather, as `inputs`."
            )
            if chance := self._possible_propensity():
                message += (
                    f" If {shown(chance)} is the chance that the logged action had, name it as "
                    "`propensity`."
                )
            if telling := [name for name in unused if QUALITY_OR_MODE.search(bare_key(name))]:
                message += f" If {shown(telling[0])} says which rows to leave out, give `where`."
            yield Problem("unused_columns", "info", message)

    def _possible_propensity(self) -> str | None:
        """Return a column that is named like a propensity, if the schema could still take one."""
        if self.roles.propensity or self.schema.holds_readings:
            return None
        names = (*self.unused(), *self.guessed)
        return next((name for name in names if _PROPENSITY.search(self._keys[name])), None)

    def blank_keys(self) -> dict[str, str]:
        """Return the keys that only a person can fill in and that may help, each with a hint."""
        hints = {}
        if not self.schema.inputs and (self.unused() or self.guessed or self.roles.time):
            hints["inputs"] = "Columns that the actions do not change, such as the weather."
        if chance := self._possible_propensity():
            hints["propensity"] = f"The chance of the logged action, perhaps {yaml_name(chance)}."
        return hints

    def as_schema(
        self,
        time: TimeSchema,
        labels: Mapping[str, Sequence[str]],
        words: Mapping[str, Sequence[str]],
    ) -> dict[str, Any]:
        """Return the content of a schema that spells out everything that was inferred.

        Args:
            time: The keys under `time`, with those that the cells settled.
            labels: Those of each of the action's columns, whether they were given or seen.
            words: Those of each category of words.
        """
        given = self.schema
        entries: dict[str, Any] = {
            role: list(names) if len(names) > 1 or role == "observation" else names[0]
            for role, names in self.roles.by_name().items()
            if role != "next_missing"
        }
        if any((described := self._action_entries(labels)).values()):
            entries["action"] = described.get(None, described)
        if categories := {**self.categories, **words}:
            entries["categories"] = {name: list(own) or None for name, own in categories.items()}
        if given.reward is not None:
            entries["reward"] = given.reward
        if given.inputs:
            entries["inputs"] = list(given.inputs)
        if given.terminated is False:
            entries["terminated"] = False
        if "time" in entries:
            entries["time"] = time.to_keys() | {"column": entries["time"]}
        entries |= {"missing": "error", "ends": "truncated"}
        entries |= {
            key: one for key, one in given.to_keys().items() if key in _KEYS_WITHOUT_COLUMNS
        }
        return entries | ({"ignore": list(self.ignored)} if self.ignored else {})

    def _action_entries(self, labels: Mapping[str, Sequence[str]]) -> dict[str | None, Any]:
        """Return the entries under `action`. A column whose labels were seen gets its own."""
        entries = dict(self.schema.action or {})
        if labels:
            given, entries = entries, {}
            for name in self.roles.action:
                if name in labels or name not in self.action_keys:
                    entries[name] = ActionSchema(labels=tuple(labels.get(name, ())))
                else:
                    key = self.action_keys[name]
                    entries[key or name] = given[key]
        return {
            key: entry.to_keys() | ({"labels": list(entry.labels)} if entry.labels else {})
            for key, entry in entries.items()
        }

    def draft(self, role: str) -> str:
        """Return the text of a schema file to start from, with a blank for the role."""
        entries = self.as_schema(self.schema.time_keys, {}, {})
        # Stated in a schema, these guesses would be trusted, though no value has been checked yet.
        for key in ("time", "episode", "step", "ends"):
            if not getattr(self.schema, key):
                entries.pop(key, None)
        blank = dict.fromkeys(key for key in (role, "observation", "reward") if key not in entries)
        example = _EXAMPLES[role]
        unused = printable(json.dumps(self.unused(), ensure_ascii=False))
        return (
            f"# A draft. Fill in the {role}, as in `{example}`, and pass it with --schema.\n"
            f"# Columns with no role yet: {unused}\n"
            + "".join(f"{key}:\n" for key in blank)
            + "".join(f"{key}:  # Optional. {hint}\n" for key, hint in self.blank_keys().items())
            + yaml.safe_dump(entries, sort_keys=False, default_flow_style=False, allow_unicode=True)
        )


def count_known(schema: Schema, names: list[str]) -> int:
    """Count the names that are usual ones, or that the schema has."""
    wanted = [*schema.observation, *schema.episode, *schema.time_keys.column]
    wanted += [schema.long.name, schema.long.value] if schema.long else []
    wanted += schema.inputs if isinstance(schema, SourceSchema) else []
    keys = {name_key(name) for name in (*wanted, *(schema.action or ())) if name}
    return sum(
        bool(_ANY_USUAL_NAME.fullmatch(bare_key(name)) or {name_key(name), bare_key(name)} & keys)
        for name in names
    )


def time_columns(header: Header) -> list[str]:
    """Return the column that is named like the time, or a date and a time of day, or none."""
    pattern = re.compile("|".join(_SCALARS["time"]))
    named = [name for name in header.columns if pattern.fullmatch(bare_key(name))]
    return LogColumns(Header(header.source, named), Schema()).roles.time


def is_reward(name: str) -> bool:
    return any(re.fullmatch(pattern, bare_key(name)) for pattern in _SCALARS["reward"])


def is_counter(name: str) -> bool:
    """Tell whether a column is named like one that numbers the rows or the steps."""
    return bool(_ROW_NUMBER.fullmatch(name_key(name)) or _STEP.fullmatch(name_key(name)))


def is_step_counter(name: str) -> bool:
    return bool(_STEP.fullmatch(bare_key(name)))


def mentions_steps(name: str) -> bool:
    """Tell whether a name has "step" among other words, like `global_step`, but no countdown."""
    key = bare_key(name)
    return bool(_STEP_WORD.search(key)) and not (_STEP.fullmatch(key) or _COUNTDOWN.search(key))


def yaml_name(column: str) -> str:
    """Spell a column's name for advice that is to be copied into a schema file."""
    return column if column.isidentifier() else printable(json.dumps(column, ensure_ascii=False))


def _is_named_like_id(name: str) -> bool:
    key = bare_key(name)
    return bool(_ID.fullmatch(name) or _UNIT_OF_WORK.fullmatch(key)) and not _STEP.fullmatch(key)


def _in_every_table(names: Iterable[str], tables: Sequence[Table]) -> list[str]:
    return [name for name in names if all(table.header.find(name) for table in tables)]


def _column_keys(columns: list[str]) -> dict[str, str]:
    """Return each column's key, with "next" in place of the other ways to spell a successor.

    A short form such as `sp` or `obs2` counts only beside `s` or `obs`, since `sp` may also be a
    setpoint, and `obs2` the second of several values.
    """
    keys = {name: bare_key(name) for name in columns}
    if any(map(_AT_T_PLUS_1.search, columns)):
        keys = {name: bare_key(_AT_T.sub("", _AT_T_PLUS_1.sub("_next", name))) for name in columns}
    known = set(keys.values())
    for name, key in keys.items():
        if name.endswith("_") and name[:-1] in keys:
            keys[name] = f"next_{key}"
        for match in filter(None, (re.fullmatch(pattern, key) for pattern in _SHORT_SUCCESSORS)):
            twin = match["name"] + match["rest"]
            is_in_a_series = key == f"{twin}2" and known & {f"{twin}1", f"{twin}3"}
            if twin in known and not is_in_a_series:
                keys[name] = f"next_{twin}"
    return keys
