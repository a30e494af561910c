"""Composing configs, checking them and building objects from them."""
