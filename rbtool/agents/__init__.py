"""Networks, policies and learning algorithms."""
