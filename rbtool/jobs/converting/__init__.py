"""The stages of `convert`: its sources, their fields, their rows, and the target."""
