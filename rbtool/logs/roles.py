"""Which column is what: as the schema says, and otherwise by the usual names."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields

from rbtool.errors import InputError
from rbtool.formats.common.names import Header, bare_key, in_vector_order, listed, name_key
from rbtool.logs.formula import Formula
from rbtool.logs.schema import Action, Schema
from rbtool.wording import shown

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
_SCALARS = {
    "reward": ("(next_)?rewards?(_next)?", "rews?", "r(_next)?"),
    "terminated": ("(next_|is_?)?(terminated|terminals?|terminations?)", "term"),
    "truncated": ("(next_|is_?)?(truncated|truncations?|time_?outs?)", "trunc", ".*_truncated"),
    "done": ("(next_|is_?)?dones?", "episode_?(end|done)s?", "is_?last", "d"),
    "not_done": ("(next_|is_?)?no[tn]_?(dones?|terminals?|terminated)",),
    "lost": ("next_missing",),
    "episode": (
        "(collector_)?(episode|eps?|traj|trajectory)s?_?(ids?|idx|index|num|number|no)?",
        "(rollout|run|session|trial)_?(ids?)?",
    ),
    "stream": ("(env|worker)_?(ids?|idx|index)?",),
    "time": ("time_?stamps?(_[a-z]+)?", "date_?time(_[a-z]+)?", "ts", "time", "date"),
}
_NOT_AN_ACTION = re.compile(r"mask|prob|log_?p|logit|name|label|space|dist|value|next|prev")
_COUNTER = re.compile(r"|unnamed_\d+|index(_level_0)?|idx|id|row|i|n")

_STEP = re.compile(
    r"t|((ep|episode)_?)?((time_?)?steps?|frame)_?(id|idx|index|count|num|number|no)?"
)
_STEP_WORD = re.compile(r"steps?($|_)")
_COUNTDOWN_WORD = re.compile(r"remain|(^|_)(left|rem|to|togo|until|till|before|budget)($|_)")
_ID = re.compile(r"(?i:(.*[\W_])?(uu|gu)?id)|.*[a-z]I[dD]")
_UNIT_OF_WORK = re.compile(
    r"(game|match|round|patient|subject|participant|user|customer|batch|lot|trip|flight|demo|"
    r"demonstration|sequence|experiment)_?(id|idx|index|num|number|no|name)?"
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
    """Empty where a formula computes it."""
    terminated: list[str] = field(default_factory=list)
    truncated: list[str] = field(default_factory=list)
    done: list[str] = field(default_factory=list)
    not_done: list[str] = field(default_factory=list)
    step: list[str] = field(default_factory=list)
    """Until the values have been seen, every column that is named like a step counter."""
    lost: list[str] = field(default_factory=list)
    """The step layout's next.missing."""
    episode: list[str] = field(default_factory=list)
    time: list[str] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)

    def by_name(self) -> dict[str, list[str]]:
        return {one.name: names for one in fields(self) if (names := getattr(self, one.name))}


class Assignment:
    """Gives a header's columns their roles."""

    def __init__(self, header: Header, schema: Schema) -> None:
        self.header, self.roles = header, Roles()
        self._keys = _plain_keys(header.columns)
        self.formula: Formula | None = None
        self.possible_ids: list[str] = []
        """Until the values have been seen, the columns that may tell episodes apart."""
        self._guessed: list[str] = []
        """The columns that are observations only because they have no other role."""
        self.actions: dict[str, Action] = {}
        """The schema's entry for each of the action's columns that has one."""
        self.ignored = header.require("ignore", schema.ignore)
        self._follow(schema)
        given = set(self.roles.by_name())
        self._recognise(schema)
        self.recognised = [role for role in self.roles.by_name() if role not in given]

    def columns(self) -> list[str]:
        """All that are read."""
        terms = [term.column for term in self.formula.terms] if self.formula else []
        names = [name for names in self.roles.by_name().values() for name in names]
        return list(dict.fromkeys(names + terms + self.possible_ids))

    def unused(self) -> list[str]:
        taken = {*self.columns(), *self.ignored}
        return [name for name in self.header.columns if name not in taken]

    def observe_the_rest(self, is_numeric: Callable[[str], bool]) -> None:
        """Where no column is named like an observation."""
        taken = {name for names in self.roles.by_name().values() for name in names}
        taken |= {*self.possible_ids}
        taken |= {*self.ignored, *(name for name in self.header.columns if is_counter(name))}
        rest = [name for name in self.header.columns if name not in taken and is_numeric(name)]
        successors = set(self._successors(rest).values())
        self.roles.observation = self._guessed = [name for name in rest if name not in successors]
        self._pair_successors()

    @property
    def names_episodes(self) -> bool:
        """Whether an id is one episode's. A run, an environment or a machine may have many."""
        return any(re.fullmatch(_SCALARS["episode"][0], bare_key(n)) for n in self.roles.episode)

    def _follow(self, schema: Schema) -> None:
        for role in (one.name for one in fields(Roles)):
            if role not in ("action", "reward", "time", "lost"):
                setattr(self.roles, role, self.header.require(role, getattr(schema, role) or ()))
        self.roles.time = self.header.require("time", schema.time.column if schema.time else ())
        for action in schema.action:
            names = self.header.require("action", [action.column] if action.column else [])
            self.actions |= dict.fromkeys(names, action)
        self.roles.action = list(self.actions)
        if schema.reward is not None:
            # A minus sign, say, makes arithmetic of what would otherwise match a column's name.
            is_name = schema.reward in self.header.columns or re.fullmatch(r"[\w ]+", schema.reward)
            if is_name and (column := self.header.find(schema.reward)):
                self.roles.reward = [column]
            else:
                self.formula = Formula(schema.reward, self.header)
        if both := [name for name in self.ignored if name in self.columns()]:
            raise InputError(f"The schema both uses and ignores {listed(both)}. Remove one entry.")

    def _recognise(self, schema: Schema) -> None:
        roles = self.roles
        if not roles.time:
            date, clock = self._scalar(["date"]), self._scalar(["time"])
            roles.time = self._scalar(_SCALARS["time"])
            roles.time = date + clock if date and clock == roles.time else roles.time
        roles.episode = roles.episode or (
            self._scalar(_SCALARS["stream"]) + self._scalar(_SCALARS["episode"])
        )
        for role in ("reward", "terminated", "truncated", "done", "not_done", "lost"):
            if not getattr(roles, role) and not (role == "reward" and self.formula):
                setattr(roles, role, self._scalar(_SCALARS[role]))
        for role in ("action_mask", "next_action_mask", "action"):
            setattr(roles, role, getattr(roles, role) or self._vector(role))
        if schema.action and schema.action[0].column is None:
            self.actions = dict.fromkeys(roles.action, schema.action[0])
        if not roles.observation:
            roles.observation = self._vector("observation")
            self._pair_successors()
            roles.next_observation = roles.next_observation or self._vector("next_observation")
        self._pair_successors()

    def suspect_counters(self, headers: Iterable[Header]) -> None:
        """Gives `step` the columns of every file that are named like a step counter."""
        names = [name for name in self._free() if _STEP.fullmatch(bare_key(name))]
        names = names or [name for name in self._free() + self._guessed if mentions_steps(name)]
        for header in headers:
            names = [name for name in names if header.find(name)]
        self.roles.step = names
        self.recognised.append("step")

    def possible_successors(self) -> list[str]:
        """The unused columns that add a 1 to each name of the observation, as `s1` does to `s`."""
        unused = {self._keys[name]: name for name in self.unused()}
        for suffix in ("1", "_1"):
            keys = [
                re.sub(r"^[a-z]+", rf"\g<0>{suffix}", self._keys[name])
                for name in self.roles.observation
            ]
            if all(key in unused for key in keys):
                return [unused[key] for key in keys]
        return []

    def suspect_ids(self, headers: Sequence[Header]) -> None:
        """Finds the unused columns of every file that are named like the id of something."""
        self.possible_ids = [
            name
            for name in self.unused()
            if (_ID.fullmatch(name) or _UNIT_OF_WORK.fullmatch(bare_key(name)))
            and not _STEP.fullmatch(bare_key(name))
            and all(header.find(name) for header in headers)
        ]

    def _free(self) -> list[str]:
        roles = self.roles.by_name()
        taken = {name for role, names in roles.items() if role != "keep" for name in names}
        return [one for one in self.header.columns if one not in taken and one not in self.ignored]

    def _scalar(self, patterns: Iterable[str]) -> list[str]:
        free = self._free()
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

    def _vector(self, role: str) -> list[str]:
        """One column of that name, or else those that add a number or a word to it."""
        keys = {name: self._keys[name] for name in self._free()}
        if role == "observation":
            keys = {name: key for name, key in keys.items() if not _is_successor(key)}
        for pattern in _VECTORS[role]:
            rests = {
                name: key[match.end() :]
                for name, key in keys.items()
                if (match := re.match(rf"{pattern}(?=$|_|\d)", key))
            }
            whole = [name for name, rest in rests.items() if not rest]
            numbered = [name for name, rest in rests.items() if re.fullmatch(r"(_?\d+)+", rest)]
            if len(pattern.removeprefix(_NEXT)) == 1:
                rests = dict.fromkeys(numbered, "")
            elif role == "action":
                rests = {n: rest for n, rest in rests.items() if not _NOT_AN_ACTION.search(rest)}
            if found := whole or (role == "action" and numbered) or list(rests):
                return in_vector_order(found)
        return []

    def _successors(self, observed: list[str]) -> dict[str, str]:
        """The free column that adds "next" to each name, for those that have one."""
        keys = {name: self._keys[name] for name in self._free()}
        by_key = {_NEXT_PART.sub("", key): n for n, key in keys.items() if _is_successor(key)}
        return {name: by_key[key] for name in observed if (key := self._keys[name]) in by_key}

    def _pair_successors(self) -> None:
        roles = self.roles
        given, roles.next_observation = roles.next_observation, []
        paired = list(self._successors(roles.observation).values())
        is_whole = len(paired) == len(roles.observation) and (not given or {*given} == {*paired})
        roles.next_observation = paired if is_whole and paired else given


_NEXT_PART = re.compile(rf"^{_NEXT}|_(next|prime)(?=$|_)")
_AT_T = re.compile(r"(?i)[ _(\[{]+t[)\]}]*(?=$|_)")
_AT_T_PLUS_1 = re.compile(r"(?i)[ _(\[{]+t ?(\+|p|_?plus_?) ?1[)\]}]*(?=$|_)")
_SHORT_SUCCESSORS = (
    r"(?P<name>s|o|obs|states?|observations?)(p|prime|2(?!\d)|_new|_after)(?P<rest>(_?\d+)*|_.*)",
    r"n_?(?P<name>s|obs|states?)(?P<rest>(_?\d+)*)",
)


def _plain_keys(columns: list[str]) -> dict[str, str]:
    """Each column's key, with "next" in place of the other ways to spell a successor.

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
            if twin in known and known.isdisjoint(
                match["name"] + digit for digit in "13" if key == f"{twin}2"
            ):
                keys[name] = f"next_{twin}"
    return keys


def _is_successor(key: str) -> bool:
    return bool(_NEXT_PART.search(key))


def is_reward(name: str) -> bool:
    return any(re.fullmatch(pattern, bare_key(name)) for pattern in _SCALARS["reward"])


def mentions_steps(name: str) -> bool:
    """Whether it has the word "step" among others, as `global_step` has, and is no countdown."""
    key = bare_key(name)
    return bool(
        _STEP_WORD.search(key) and not (_STEP.fullmatch(key) or _COUNTDOWN_WORD.search(key))
    )


def is_counter(name: str) -> bool:
    return bool(_COUNTER.fullmatch(name_key(name)) or _STEP.fullmatch(name_key(name)))


_USUAL = re.compile(
    "|".join(
        [
            *(rf"{one}(_?\d+)*" for names in _VECTORS.values() for one in names),
            *(rf"({_NEXT})?{one}_.*" for one in (*_OBSERVATIONS[:3], "actions?")),
            *(one for names in _SCALARS.values() for one in names),
        ]
    )
)


def count_known(schema: Schema, names: list[str]) -> int:
    """How many of these names are usual ones, or named in the schema."""
    wanted = [*schema.observation, *schema.episode, *(schema.time.column if schema.time else ())]
    wanted += [action.column for action in schema.action if action.column]
    keys = {name_key(name) for name in wanted}
    return sum(
        bool(_USUAL.fullmatch(bare_key(name))) or bool({name_key(name), bare_key(name)} & keys)
        for name in names
    )
