"""A reward's arithmetic. It is parsed, and only what is listed here is computed."""

import ast
import functools
import keyword
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from rbtool.data.steps import Array
from rbtool.errors import InputError, nearest
from rbtool.formats.common.names import Header
from rbtool.wording import counted, shown

_MOST_CHARACTERS = 10_000
_TYPOGRAPHY = str.maketrans("\u2212\u2013\u00d7\u2018\u2019\u201c\u201d", "--*''\"\"")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Not: np.logical_not,
    ast.And: lambda *values: functools.reduce(np.logical_and, values),
    ast.Or: lambda *values: functools.reduce(np.logical_or, values),
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
_OF_ONE_VALUE = "abs sign square sqrt exp log log10 sin cos tanh floor ceil round"
_FUNCTIONS: dict[str, tuple[Callable[..., Any], int | None]] = {
    **{name: (getattr(np, name), 1) for name in _OF_ONE_VALUE.split()},
    "min": (lambda *values: functools.reduce(np.minimum, values), None),
    "max": (lambda *values: functools.reduce(np.maximum, values), None),
    "clip": (np.clip, 3),
    "where": (np.where, 3),
}
"""Each with its number of arguments, where None is two or more."""


@dataclass(frozen=True)
class Term:
    """A value that the formula reads in each row."""

    column: str
    is_next: bool = False
    index: tuple[int, ...] = ()
    equals: str | None = None
    """A label. The term is then 1 where the column holds it, and 0 elsewhere."""


_Part = Callable[[Mapping[Term, Array]], Any]


class Formula:
    def __init__(self, text: str, header: Header) -> None:
        self.text, self._header = text, header
        self.terms: list[Term] = []
        self._stand_ins: dict[str, str] = {}
        if len(text) > _MOST_CHARACTERS:
            self._refuse(f"is longer than {_MOST_CHARACTERS:,} characters. Shorten it.")
        try:
            tree = ast.parse(self._with_plain_names(text), mode="eval")
            self._compute = self._part(tree.body)
        except InputError:
            raise
        except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
            fix = "Check its brackets, and put a name with spaces or signs in `backticks`."
            self._refuse(f"is neither a column nor arithmetic. {header.suggest(text, fix)}")

    def compute(self, values: Mapping[Term, Array], rows: int) -> Array:
        """From one flat array for each of `terms`."""
        with np.errstate(all="ignore"):
            return np.broadcast_to(self._compute(values), rows).astype(np.float64)

    def _refuse(self, cause: str) -> NoReturn:
        raise InputError(f"The schema's reward {shown(self.text)} {cause}")

    def _with_plain_names(self, text: str) -> str:
        """Replaces each name that Python's grammar would not take."""
        folded = text.casefold()
        odd = [
            re.escape(column)
            for column in sorted(self._header.columns, key=len, reverse=True)
            if column.casefold() in folded
            and re.search(r"[^\W\d]", column)
            and not (column.isidentifier() and not keyword.iskeyword(column))
        ]
        names = "|".join(odd) or "(?!)"
        pattern = rf"""`([^`]+)`|"[^"]*"|'[^']*'|(?<!\w)({names})(?!\w)"""

        def stand_in_for(match: re.Match[str]) -> str:
            if not (name := match[1] or match[2]):
                return match[0]
            stand_in = f"__column_{len(self._stand_ins)}"
            self._stand_ins[stand_in] = name
            return stand_in

        text = re.sub(pattern, stand_in_for, text, flags=re.IGNORECASE)
        return " ".join(text.translate(_TYPOGRAPHY).split())

    def _part(self, node: ast.expr) -> _Part:
        match node:
            case ast.Constant(value=int() | float() as value):
                number = np.float64(value)
                return lambda _: number
            case ast.Name(id="pi") if not self._header.find("pi"):
                return lambda _: np.pi
            case ast.Name() | ast.Attribute() | ast.Subscript() | ast.Constant(value=str()):
                return self._read(self._term(node))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _apply(_OPERATORS[type(op)], self._part(left), self._part(right))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _apply(_OPERATORS[type(op)], self._part(operand))
            case ast.BoolOp(op, values):
                return _apply(_OPERATORS[type(op)], *map(self._part, values))
            case ast.IfExp(test, body, orelse):
                return _apply(np.where, *map(self._part, (test, body, orelse)))
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as op], [ast.Constant(str() as label)]):
                holds = self._read(replace(self._term(left), equals=label))
                return holds if isinstance(op, ast.Eq) else _apply(np.logical_not, holds)
            case ast.Compare(left, ops, others) if all(type(op) in _OPERATORS for op in ops):
                sides = [self._part(side) for side in (left, *others)]
                tests = [
                    _apply(_OPERATORS[type(op)], *sides[i : i + 2]) for i, op in enumerate(ops)
                ]
                return _apply(_OPERATORS[ast.And], *tests)
            case ast.Call(ast.Name(name), arguments, []):
                return self._call(name, arguments)
            case ast.BinOp(op=ast.BitXor()):
                self._refuse("uses ^. Write ** for a power.")
        self._refuse(_ONLY_ARITHMETIC)

    def _call(self, name: str, arguments: list[ast.expr]) -> _Part:
        if name.lower() not in _FUNCTIONS:
            self._refuse(f"calls the unknown function '{name}'. {nearest(name, _FUNCTIONS)}")
        function, count = _FUNCTIONS[name.lower()]
        if len(arguments) != (count or max(2, len(arguments))):
            self._refuse(
                f"gives {name} {counted(len(arguments), 'value')}. Give {count or 'two or more'}."
            )
        return _apply(function, *map(self._part, arguments))

    def _read(self, term: Term) -> _Part:
        if term not in self.terms:
            self.terms.append(term)
        return lambda values: values[term]

    def _term(self, node: ast.expr) -> Term:
        if isinstance(node, ast.Subscript):
            term = self._term(node.value)
            places = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            if not all(re.fullmatch(r"-?\d+", ast.unparse(place)) for place in places):
                self._refuse("has an index that is not a whole number. Write one like state[0].")
            return replace(term, index=(*term.index, *(int(ast.unparse(p)) for p in places)))
        name = self._name(node)
        is_next = name.lower().startswith("next.")
        # A column named next_temp must not change what next.temp means.
        if is_next and name not in self._header.columns:
            if column := self._header.find(name := name[len("next.") :]):
                return Term(column, is_next=True)
        elif column := self._header.find(name):
            return Term(column)
        fix = self._header.suggest(name)
        self._refuse(f"reads {shown(name)}, which {self._header.source} does not have. {fix}")

    def _name(self, node: ast.expr) -> str:
        match node:
            case ast.Name(name) | ast.Constant(str() as name):
                return self._stand_ins.get(name, name)
            case ast.Attribute(value, name):
                return f"{self._name(value)}.{self._stand_ins.get(name, name)}"
        self._refuse(_ONLY_ARITHMETIC)


_ONLY_ARITHMETIC = (
    "is more than arithmetic. Use columns, numbers, + - * / **, comparisons and the functions "
    f"{', '.join(_FUNCTIONS)}."
)


def _apply(function: Callable[..., Any], *parts: _Part) -> _Part:
    return lambda values: np.asarray(function(*(part(values) for part in parts)), np.float64)


def in_each_row(rows: Array, index: tuple[int, ...]) -> Array:
    where: Any = (slice(None), *index)
    return rows[where]


def pick(term: Term, rows: Array) -> Array:
    """The one value of each row that the term stands for."""
    shape = rows.shape[1:]
    try:
        picked = in_each_row(rows, term.index)
    except IndexError:
        picked = None
    if picked is None or picked.size != len(rows):
        fix = f"Pick one value, such as {term.column}{[0] * len(shape)}" if shape else "Remove it"
        raise InputError(
            f"The schema's reward reads {term.column}{list(term.index) or ''}, and a row of "
            f"'{term.column}' has the shape {list(shape)}. {fix}."
        )
    return picked.reshape(-1).astype(np.float64)
