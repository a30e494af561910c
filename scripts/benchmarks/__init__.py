"""Speed comparisons with other libraries. Run them with scripts/benchmark."""
