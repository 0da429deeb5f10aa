"""Give what a boolean mask selects a fixed shape, so that a loss on `x[mask]` is one program for every count.

The selection keeps all of its rows. Each operation reads a harmless constant in the rows that were not selected, which
also stops their gradients, and a reduction leaves them out. That is right only if rows never meet before they are
reduced, and if nobody else sees them. `rules.py` decides that, `rewriting.py` changes the graph, and `rows.py` runs.
"""
