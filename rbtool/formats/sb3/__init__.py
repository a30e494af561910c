"""Stable-Baselines3's replay buffers."""
