"""Whether a device's values are the CPU's."""

import torch

TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 2**-8, torch.bfloat16: 2**-5}
"""Relative to an element and to the tensor's median size. For 16-bit types, this is four units in the last place."""
_CPU_ERRORS = 4
"""An ill-conditioned result may be this many times as far from the float64 result as the CPU's own."""


def difference(actual, expected, wide, coarsest, only_layout=False):
    """Describe how two lists of values differ, if they do. `wide()` gives those of the call in float64, or None."""
    if len(actual) != len(expected):
        return f"{len(actual)} values, not {len(expected)}"
    for index, (got, right) in enumerate(zip(actual, expected, strict=True)):
        if not (torch.is_tensor(got) or torch.is_tensor(right)) and isinstance(right, float | complex):
            got, right = torch.tensor(got), torch.tensor(right)
        if not (torch.is_tensor(got) and torch.is_tensor(right)):
            if type(got) is not type(right) or got != right:
                return f"value {index} is {got!r}, not {right!r}"
        elif (got.dtype, got.shape) != (right.dtype, right.shape):
            return f"value {index} is {got.dtype}{list(got.shape)}, not {right.dtype}{list(right.shape)}"
        elif not only_layout and (text := _values(got, right, lambda i=index: wide() and wide()[i], coarsest)):
            return f"value {index} of {len(actual)} {text}"
    return None


def _values(got, right, wide, coarsest):
    got, right = (each.detach().to_dense().resolve_conj() for each in (got, right))
    if got.dtype != torch.complex32 and torch.equal(got, right):
        return None
    if not (right.is_floating_point() or right.is_complex()):
        wrong = got != right
        # The CPU's adaptive pooling rounds its indices to bfloat16.
        if coarsest and torch.is_tensor(exact := wide()) and exact.shape == got.shape:
            wrong &= got != exact
    else:
        tolerance = max(TOLERANCES[right.dtype.to_real()], TOLERANCES.get(coarsest, 0))
        got, right = _real(got), _real(right)
        wrong = ~_is_near(got, right, tolerance)
        if wrong.any() and torch.is_tensor(exact := wide()) and _real(exact).shape == right.shape:
            exact = _real(exact)
            slack = _CPU_ERRORS * (right - exact).abs().nan_to_num(0, 0, 0).max()
            wrong &= ~_is_near(got, exact, tolerance, slack)
    if not wrong.any():
        return None
    example = f"{got[wrong][0].item():.7g}, not {right[wrong][0].item():.7g}"
    return f"differs in {int(wrong.sum())} of {wrong.numel()}: {example}"


def _real(x):
    x = x.detach().to_dense().resolve_conj()
    return torch.view_as_real(x.to(torch.complex128)) if x.is_complex() else x.double()


def _is_near(got, right, tolerance, slack=0):
    sizes = right[right.isfinite() & (right != 0)].abs()
    # What should cancel to zero keeps the rounding errors of its terms, which are of the order of 1 in these samples.
    floor = tolerance * max(float(sizes.median()) if len(sizes) else 0, 0.1)
    return torch.isclose(got, right, rtol=tolerance, atol=floor + float(slack), equal_nan=True)
