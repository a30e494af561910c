"""The work that faults are put in the way of."""

from scripts.fault_campaign.scenarios import collect, convert, dumps, train

SCENARIOS = {
    scenario.name: scenario
    for module in (collect, dumps, convert, train)
    for scenario in module.SCENARIOS
}
