"""The systems of the suite `plants`. `CASES[name](seed)` writes a log, and scores any policy."""

from scripts.score_tables.plants.case import Case
from scripts.score_tables.plants.dead_time import DeadTime

CASES: dict[str, type[Case]] = {
    "dead_time": DeadTime,
}
