"""How a tensor lies on a mesh. Preflight's compiler, which loads no torch, needs this too."""

Spec = tuple[tuple[str, ...], ...]
"""For each dimension of a tensor, the axes of the mesh over which it is split."""
