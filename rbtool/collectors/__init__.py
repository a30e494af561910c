"""The rollout loop and the drivers around it."""
