"""Operators that torch's own references in Python write in terms of others. `make test-operators` vets the list."""

from sparkgap.core import torch_operators
from sparkgap.engines.jax.lowerings.table import DECOMPOSITIONS, operators

_ACTIVATIONS = """
    elu elu_backward celu glu glu_backward hardshrink softshrink hardsigmoid hardsigmoid_backward hardswish
    hardswish_backward hardtanh_backward log_sigmoid_forward log_sigmoid_backward mish mish_backward silu_backward
    softplus softplus_backward threshold _prelu_kernel _prelu_kernel_backward rrelu_with_noise_backward
"""
_LOSSES = """
    mse_loss mse_loss_backward huber_loss huber_loss_backward smooth_l1_loss smooth_l1_loss_backward
    binary_cross_entropy binary_cross_entropy_backward soft_margin_loss soft_margin_loss_backward
"""
_OTHERS = """
    logit logit_backward sinc special_entr special_log_ndtr heaviside nan_to_num nansum trace renorm addr linalg_cross
    im2col col2im unfold_backward pixel_shuffle pixel_unshuffle channel_shuffle narrow_copy isin.Tensor_Scalar
    _addmm_activation
"""

for _operator in operators(_ACTIVATIONS + _LOSSES + _OTHERS):
    if _reference := torch_operators.reference(_operator):
        DECOMPOSITIONS[_operator] = _reference
