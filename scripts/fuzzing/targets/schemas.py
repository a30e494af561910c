"""Schema files, for a log and as repairs of a saved buffer."""

import copy
from pathlib import Path

import yaml

from rbtool.data.disk.saved_buffer import FolderWriter
from scripts.fuzzing import logs
from scripts.fuzzing.cases import Case
from scripts.fuzzing.changes import change_file, change_value, to_text
from scripts.fuzzing.samples import make_metadata, make_steps

_SCHEMAS = {
    "bounds": logs.PLANT_SCHEMA,
    "labels": {
        "observation": "te*",
        "action": {"mode": {"labels": ["idle", "low", "high"]}},
        "reward": "where(flow > 1, temp ** 2, -1) if setpoint else 0",
        "time": {"column": ["ts"], "format": "%Y-%m-%d %H:%M:%S", "max_gap": "1h30min"},
        "done": ["stop"],
        "keep": ["setpoint"],
        "ignore": ["line"],
        "missing": "hold",
        "ends": "terminal",
        "shift_flags": 1,
        "decimal": ".",
        "encoding": "cp1252",
    },
    "repairs": {
        "action": {"labels": ["left", "right"]},
        "reward": "reward - 0.1 * abs(next.observation[1]) * action",
        "time_limit": 6,
        "shift_flags": -1,
        "missing": "split",
    },
}
_YAML = (
    *("&a [*a]", "!!binary AA==", "!!set {a}", "!!timestamp 2024-13-01", "!!int x", "!!float x"),
    *("!!bool x", "!!timestamp x", "!!python/name:builtins.len", "{[a]: 1}", "{<<: 1}", "!!map x"),
    "[&a0 [x,x,x]," + ",".join(f"&a{n + 1} [*a{n},*a{n},*a{n}]" for n in range(30)) + "]",
    "{a: &a0 {x: 1}," + ",".join(f"a{n}: &a{n + 1} {{<<: [*a{n},*a{n}]}}" for n in range(40)) + "}",
    *("'9**9**9**9'", "'1/0'", "'temp[99]'", "'temp[-1]'", "'next.next.temp'", "'min()'", "'`'"),
    *(
        "'" + "-" * 5000 + "1'",
        "'" + "(" * 500 + "'",
        "'" + "1+" * 5000 + "1'",
        "'" + "9" * 400 + "'",
    ),
    *(
        "'\"a\" * 9'",
        "'lambda: 1'",
        "'1j'",
        "'round(1, 1e9)'",
        "'" + "*a" * 40 + "'",
        "'%'",
        "'%Y%Y'",
    ),
    *("hex", "utf_16", "idna", "unicode_escape", "9999999999999999999h", "../x", "Europe"),
)


def samples(folder: Path) -> list[Path]:
    for name, schema in _SCHEMAS.items():
        (folder / name).mkdir(parents=True)
        (folder / name / "schema.yaml").write_text(yaml.safe_dump(schema))
        if name == "repairs":
            with FolderWriter(folder / name / "data") as writer:
                writer.commit([make_steps(0, 18)], metadata=make_metadata())
        else:
            (folder / name / "data").write_bytes(logs.as_csv(logs.plant_rows()))
    return [folder / name for name in _SCHEMAS]


def change(case: Case) -> None:
    path, random = case.folder / "schema.yaml", case.random
    schema = copy.deepcopy(_SCHEMAS[case.sample.name])
    match random.randrange(4):
        case 0:
            description = change_file(path, random)
        case 1:
            parent = random.choice([schema, schema, schema.get("time", schema)])
            key, text = random.choice([*parent, "reward"]), random.choice(_YAML)
            parent[key] = "HERE"
            path.write_text(to_text(schema, indent=1).replace('":', '": ').replace('"HERE"', text))
            description = f"{key}: {text:.60}"
        case _:
            description = change_value(schema, random)
            path.write_text(to_text(schema))  # JSON is YAML too.
    case.changed(description, is_content_known=False)


def use(case: Case) -> None:
    logs.use_log(case, case.folder / "data", case.folder / "schema.yaml")
