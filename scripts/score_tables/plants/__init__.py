"""The systems of the suite `plants`. `CASES[name](seed)` writes a log, and scores any policy."""

from scripts.score_tables.plants.case import Case
from scripts.score_tables.plants.dead_time import DeadTime
from scripts.score_tables.plants.heater_lab import HeaterLab
from scripts.score_tables.plants.industrial_benchmark import IndustrialBenchmark
from scripts.score_tables.plants.sepsis import Sepsis
from scripts.score_tables.plants.switch_and_setpoint import SwitchAndSetpoint

CASES: dict[str, type[Case]] = {
    "dead_time": DeadTime,
    "switch_and_setpoint": SwitchAndSetpoint,
    "tclab": HeaterLab,
    "industrial_benchmark": IndustrialBenchmark,
    "icu_sepsis": Sepsis,
}
