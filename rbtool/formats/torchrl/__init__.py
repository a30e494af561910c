"""TorchRL's buffer dumps."""
