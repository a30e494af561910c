"""Large fields, such as images, as numbers that refer to frames which are each kept once."""
