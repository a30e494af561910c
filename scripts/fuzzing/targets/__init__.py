"""For each kind of file: sound samples, changes to them, and what a user does with them."""
