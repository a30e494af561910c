"""Reading a schema's YAML."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from rbtool.data.damage import DECODING_ERRORS
from rbtool.errors import InputError, one_line

_MOST_BYTES = 4 << 20
_MOST_VALUES = 200_000
_MOST_NESTING = 32
_BOOLEAN = "tag:yaml.org,2002:bool"
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Leaves values as text, since YAML would make `off` a boolean and `007` the number 7."""

    yaml_implicit_resolvers: ClassVar[dict[str, list[Any]]] = {
        first: [resolver for resolver in resolvers if resolver[0] in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str):
                if key.value in seen:
                    problem = f"'{key.value}' is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(_BOOLEAN, re.compile("^(true|false)$", re.IGNORECASE), list("tTfF"))


def require_bounded(content: bytes) -> None:
    """Raises ValueError. A few lines of aliases can stand for billions of values."""
    sizes: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, count))
            sizes[event.anchor] = _MOST_VALUES  # Until it closes, an alias of it is a cycle.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if count > _MOST_VALUES or len(unclosed) > _MOST_NESTING:
            raise ValueError("it is nested too deeply, or stands for too many values")


def read_schema_file(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"Cannot read the schema {path}: {error.strerror or error}. Check the path."
        ) from error
    if len(content) > _MOST_BYTES:
        raise InputError(f"{path} is too large to be a schema. Give a YAML file.")
    try:
        require_bounded(content)
        entries = yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"The schema {path} is not valid YAML at line {line}: {error.problem}. Correct it: "
            "indent with spaces, and quote a value that holds any of * ` : # [ ]."
        ) from error
    except (yaml.YAMLError, *DECODING_ERRORS) as error:
        raise InputError(
            f"The schema {path} cannot be read: {one_line(error)}. Save it as YAML in UTF-8."
        ) from error
    return {} if entries is None else entries
