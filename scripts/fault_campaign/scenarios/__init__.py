"""The work that faults are put in the way of."""

from scripts.fault_campaign.scenarios import collecting, converting, dumping, training

SCENARIOS = {
    scenario.name: scenario
    for module in (collecting, dumping, converting, training)
    for scenario in module.SCENARIOS
}
