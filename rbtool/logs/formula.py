"""A schema's formulas: the reward, and the conditions that rows must meet.

One is parsed with Python's grammar, but never run as Python. Only the operators and functions that
are listed here are computed, with NumPy, on whole blocks of rows.
"""

import ast
import contextlib
import copy
import functools
import itertools
import keyword
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import numpy as np

from rbtool.data.steps import Array
from rbtool.errors import InputError, nearest
from rbtool.logs.names import Header, as_amounts, label_key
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
"""Each function, with its number of arguments. None stands for two or more."""
_ONLY_ARITHMETIC = (
    "is more than arithmetic. Use columns, numbers, + - * / **, comparisons and the functions "
    f"{', '.join(_FUNCTIONS)}."
)


@dataclass(frozen=True)
class Term:
    """A value that a formula reads in each row, such as `temp`, `next.temp` or `state[0]`."""

    column: str
    is_next: bool = False
    is_previous: bool = False
    """Whether it is read in the step before. An episode's first step stands in for that itself."""
    index: tuple[int, ...] = ()
    equals: str | None = None
    """A label to compare with. The term is then 1 where the column holds it, and 0 elsewhere."""
    is_matched: bool = False
    """Whether it is only told apart from its own column, as in `pump != prev.pump`. A word's code
    can then stand for it."""

    @property
    def is_amount(self) -> bool:
        """Whether the column must hold numbers."""
        return self.equals is None and not self.is_matched

    def pick(self, rows: Array) -> Array:
        """Return the one value that the term stands for in each of its column's rows."""
        shape = list(rows.shape[1:])
        in_each_row: Any = (slice(None), *self.index)
        with contextlib.suppress(IndexError):
            if (picked := rows[in_each_row]).size == len(rows):
                return picked.reshape(-1).astype(np.float64)
        fix = f"Pick one value, such as {self.column}{[0] * len(shape)}" if shape else "Remove it"
        raise InputError(
            f"The schema reads {self.column}{list(self.index) or ''}, and a row of "
            f"'{self.column}' has the shape {shape}. {fix}."
        )

    def of_codes(self, codes: Array, labels: Sequence[str]) -> Array:
        """Return the term's values, given the places of its column's values among their labels.

        Labels such as 0, 50 and 100 count as those numbers. A code that is no label's gives NaN.
        """
        if self.equals is None:
            values = as_amounts(labels) or list(map(float, range(len(labels))))
        else:
            values = [float(label_key(one) == label_key(self.equals)) for one in labels]
        is_known = (codes >= 0) & (codes < len(labels))
        return np.array([*values, np.nan])[np.where(is_known, codes, -1).astype(np.int64)]


_Part = Callable[[Mapping[Term, Array]], Any]
"""A compiled part of a formula, which computes its result from the values of the terms."""


class Formula:
    """Arithmetic over the columns of a header. `terms` lists what it reads.

    Args:
        key: What messages call the formula, such as the schema's key for it.
    """

    def __init__(self, text: str, header: Header, key: str = "reward") -> None:
        self.text, self._header, self._key = text, header, key
        self.terms: list[Term] = []
        self._stand_ins: dict[str, str] = {}
        if len(text) > _MOST_CHARACTERS:
            self._refuse(f"is longer than {_MOST_CHARACTERS:,} characters. Shorten it.")
        try:
            self._tree = ast.parse(self._with_plain_names(text), mode="eval").body
            self._compute = self._compile(self._tree)
        except InputError:
            raise
        except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
            fix = "Check its brackets, and put a name with spaces or signs in `backticks`."
            if re.search(r"(?<![<>=!])=(?!=)|<>|&&|\|\||\b(AND|OR|NOT)\b", text):
                fix = "Compare with == or !=, and join conditions with `and` or `or`."
            else:
                fix = header.suggest(text, fix)
            self._refuse(f"is neither a column nor arithmetic. {fix}")

    @property
    def is_condition(self) -> bool:
        """Whether the result is true or false, and not an amount."""
        return _is_condition(self._tree)

    def conditions(self) -> list[Self]:
        """Return the parts that `and` joins, each as a formula with terms of its own."""
        parts = []
        for node in _joined_by_and(self._tree):
            part = copy.copy(self)
            part.terms, part._tree = [], node
            part._compute = part._compile(node)
            parts.append(part)
        return parts

    def bounds(self) -> Iterator[tuple[Term, float]]:
        """Yield each term that the condition plainly compares with a number, and that number."""
        for node in _joined_by_and(self._tree):
            sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
            for pair in itertools.pairwise(sides):
                for side, other in (pair, pair[::-1]):
                    with contextlib.suppress(InputError, ValueError):  # They are something else.
                        yield self._term(side), float(ast.unparse(other))

    @np.errstate(all="ignore")
    def evaluate(self, values: Mapping[Term, Array], rows: int) -> Array:
        """Return the float64 result for so many rows, given a flat array for each of `terms`."""
        return np.broadcast_to(self._compute(values), rows).astype(np.float64)

    def fails(self, values: Mapping[Term, Array], rows: int) -> Array:
        """Mark the rows where a condition is false, apart from those where it reads no value."""
        is_known = np.all([np.isfinite(values[term]) for term in self.terms], axis=0)
        return np.asarray(is_known & (np.nan_to_num(self.evaluate(values, rows)) == 0))

    def compute(
        self, values: Mapping[Term, Array], are_steps: Array, place: Callable[[int], str]
    ) -> Array:
        """Return float32 rewards for a block of rows, and refuse one that is not finite.

        Args:
            values: A flat array for each of `terms`.
            are_steps: Which of the rows are steps. The others may get any reward.
            place: Says where a row of the block is in the data.
        """
        with np.errstate(all="ignore"):
            rewards = self.evaluate(values, len(are_steps)).astype(np.float32)
        if (wrong := ~np.isfinite(rewards) & are_steps).any():
            row = int(wrong.argmax())
            fix = "Guard its divisions, roots and logarithms with max or where."
            if not all(np.isfinite(column[row]) for column in values.values()):
                fix = "It reads NaN or infinity there. Put `missing: split` in the schema."
            raise InputError(
                f"{place(row)}: the reward {shown(self.text)} is {rewards[row]}. {fix}"
            )
        return rewards

    def _refuse(self, cause: str) -> NoReturn:
        raise InputError(f"The schema's {self._key} {shown(self.text)} {cause}")

    def _with_plain_names(self, text: str) -> str:
        """Replace each column name that Python's grammar would not take by a stand-in."""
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

    def _compile(self, node: ast.expr) -> _Part:
        match node:
            case ast.Constant(value=int() | float() as value):
                number = np.float64(value)
                return lambda _: number
            case ast.Name(id="pi") if not self._header.find("pi"):
                return lambda _: np.pi
            case ast.Name() | ast.Attribute() | ast.Subscript() | ast.Constant(value=str()):
                return self._compile_term(self._term(node))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _apply(_OPERATORS[type(op)], self._compile(left), self._compile(right))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _apply(_OPERATORS[type(op)], self._compile(operand))
            case ast.BoolOp(op, values):
                return _apply(_OPERATORS[type(op)], *map(self._compile, values))
            case ast.IfExp(test, body, orelse):
                return _apply(np.where, *map(self._compile, (test, body, orelse)))
            case ast.Compare(
                left, [ast.Eq() | ast.NotEq() as op], [ast.Constant(str() as label)]
            ) | ast.Compare(ast.Constant(str() as label), [ast.Eq() | ast.NotEq() as op], [left]):
                holds = self._compile_term(replace(self._term(left), equals=label))
                return holds if isinstance(op, ast.Eq) else _apply(np.logical_not, holds)
            case ast.Compare(
                left,
                [ast.In() | ast.NotIn() as op],
                [ast.Tuple(choices) | ast.List(choices) | ast.Set(choices)],
            ) if choices:
                tests = [self._compile(ast.Compare(left, [ast.Eq()], [one])) for one in choices]
                holds = _apply(_FUNCTIONS["max"][0], *tests)
                return holds if isinstance(op, ast.In) else _apply(np.logical_not, holds)
            case ast.Compare(_, [ast.Eq() | ast.NotEq()], [ast.Name(word)]) if self._is_word(word):
                self._refuse(
                    f"compares with {shown(word)}, which is no column of {self._header.source}. "
                    f'If it is a word, put it in quotes, as in "{word}".'
                )
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as op], [right]) if (
                self._are_of_one_column(left, right)
            ):
                terms = (replace(self._term(side), is_matched=True) for side in (left, right))
                return _apply(_OPERATORS[type(op)], *map(self._compile_term, terms))
            case ast.Compare(left, ops, others) if all(type(op) in _OPERATORS for op in ops):
                sides = [self._compile(side) for side in (left, *others)]
                tests = [
                    _apply(_OPERATORS[type(op)], *sides[i : i + 2]) for i, op in enumerate(ops)
                ]
                return _apply(_OPERATORS[ast.And], *tests)
            case ast.Call(ast.Name(name), arguments, []):
                return self._compile_call(name, arguments)
            case ast.BinOp(op=ast.BitXor()):
                self._refuse("uses ^. Write ** for a power.")
            case ast.BinOp(op=ast.BitAnd() | ast.BitOr()):
                self._refuse("uses & or |. Write `and` or `or`.")
        self._refuse(_ONLY_ARITHMETIC)

    def _is_word(self, name: str) -> bool:
        return not (name == "pi" or name in self._stand_ins or self._header.find(name))

    def _are_of_one_column(self, left: ast.expr, right: ast.expr) -> bool:
        with contextlib.suppress(InputError):  # A side may be any arithmetic.
            return self._term(left).column == self._term(right).column
        return False

    def _compile_call(self, name: str, arguments: list[ast.expr]) -> _Part:
        if name.lower() not in _FUNCTIONS:
            self._refuse(f"calls the unknown function '{name}'. {nearest(name, _FUNCTIONS)}")
        function, count = _FUNCTIONS[name.lower()]
        if len(arguments) != (count or max(2, len(arguments))):
            self._refuse(
                f"gives {name} {counted(len(arguments), 'value')}. Give {count or 'two or more'}."
            )
        return _apply(function, *map(self._compile, arguments))

    def _compile_term(self, term: Term) -> _Part:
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
        is_next, is_previous = (name.lower().startswith(one) for one in ("next.", "prev."))
        may_look_back = is_previous and name not in self._header.columns
        if may_look_back and (column := self._header.find(name[len("prev.") :])):
            return Term(column, is_previous=True)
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


def reads_previous(text: str, columns: Sequence[str]) -> bool:
    """Return whether a formula may read the step before, given some of its table's columns."""
    try:
        return any(term.is_previous for term in Formula(text, _OpenHeader("", columns)).terms)
    except InputError:  # It has some other column's name, with spaces and without backticks.
        return "prev." in text.lower()


class _OpenHeader(Header):
    """A header that takes any unknown name for one more column."""

    def find(self, name: str) -> str:
        return super().find(name) or name


def _is_condition(node: ast.expr) -> bool:
    if isinstance(node, ast.IfExp):
        return _is_condition(node.body) and _is_condition(node.orelse)
    is_negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    return is_negation or isinstance(node, ast.Compare | ast.BoolOp)


def _joined_by_and(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
        return [part for value in node.values for part in _joined_by_and(value)]
    return [node]


def _apply(function: Callable[..., Any], *parts: _Part) -> _Part:
    return lambda values: np.asarray(function(*(part(values) for part in parts)), np.float64)
