"""A step that cannot be replayed whole: compiled pieces, with its own Python between them."""
