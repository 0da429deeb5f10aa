"""Kernels that torch expects of a device, and that cannot be the CPU's."""

import torch


def _add(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _add(input_gates, input_bias) + _add(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    new, old = _add(input_gates, input_bias).chunk(3, 1), _add(hidden_gates, hidden_bias).chunk(3, 1)
    reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    return candidate + keep * (hidden - candidate), candidate


def register():
    """The kernels last as long as the returned library."""
    library = torch.library.Library("aten", "IMPL")
    # Above autograd, the cells need no backward kernels. Inference mode skips that key.
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        library.impl("_thnn_fused_gru_cell", _gru_cell, key)
    library.impl("_fused_sdp_choice", lambda *_, **__: int(torch.nn.attention.SDPBackend.MATH), "HPU")
    return library
