"""A replay buffer whose rows are in Ray actors."""
