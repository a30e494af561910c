"""Small logs of known content, and the formats that they are saved in."""

import csv
import io
import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import rbtool
from rbtool.data.steps import Steps, concatenate
from rbtool.sources import open_source
from scripts.fuzzing.cases import Case

Rows = list[dict[str, Any]]


def episode_rows() -> Rows:
    """Return a log whose columns all have usual names, so that it needs no schema."""
    return [
        {
            "episode": n // 4,
            "step": n % 4,
            "obs": [n / 2, n / 4],
            "action": n % 2,
            "reward": n / 8,
            "next_obs": [(n + 1) / 2, (n + 1) / 4],
            "done": n % 4 == 3,
        }
        for n in range(12)
    ]


def plant_rows() -> Rows:
    return [
        {
            "ts": f"2024-03-01 10:{n * 2 + 20 * (n > 7):02}:00",
            "line": "ab"[n > 5],
            "temp": 70 + n / 2,
            "flow": None if n == 3 else n / 4,
            "mode": ("idle", "low", "high")[n % 3],
            "setpoint": 60.5 + n,
            "stop": n == 5,
        }
        for n in range(12)
    ]


PLANT_SCHEMA = {
    "observation": ["temp", "flow"],
    "action": {"setpoint": {"low": 60, "high": 90}},
    "reward": "-abs(next.temp - 75) - 0.1 * (mode == 'high')",
    "episode": "line",
    "terminated": "stop",
    "time": {"column": "ts", "max_gap": "15min", "zone": "Europe/Berlin"},
    "missing": "split",
}


def as_csv(rows: Rows) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue().encode(errors="surrogatepass")


def as_parquet(table: pa.Table, **options: Any) -> bytes:
    pq.write_table(table, content := io.BytesIO(), **options)
    return content.getvalue()


def read_steps(source: Path, schema: Any) -> Steps:
    chunks = list(open_source(source, schema).chunks())
    return concatenate(chunks) if chunks else {}


def use_log(case: Case, source: Path, schema: Any) -> None:
    with case.using("inspect"):
        json.dumps(rbtool.inspect_buffer(source, schema=schema, strict=True), allow_nan=False)
    with case.using("load and sample"):
        rbtool.load_dataset(source, schema).sample(4)
