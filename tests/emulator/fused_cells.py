"""CPU kernels for the fused cells that nn.LSTM and nn.GRU use on a card that has no cuDNN.

torch has them for CUDA only. torch_backend.py registers `KERNELS`, and cuda:0 then has them.
"""

import torch


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None):
    i, f, g, o = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * cx + i * g
    return o * cy.tanh(), cy, torch.cat([i, f, g, o], 1)


def _lstm_backward(grad_hy, grad_cy, cx, cy, workspace, has_bias):
    grad_hy, grad_cy = (torch.zeros_like(cy) if g is None else g for g in (grad_hy, grad_cy))
    i, f, g, o = workspace.chunk(4, 1)
    grad_c = grad_cy + grad_hy * o * (1 - cy.tanh() ** 2)
    through_c = [grad_c * g * i * (1 - i), grad_c * cx * f * (1 - f), grad_c * i * (1 - g**2)]
    gates = torch.cat([*through_c, grad_hy * cy.tanh() * o * (1 - o)], 1)
    return gates, grad_c * f, gates.sum(0) if has_bias else None


def _gru(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None):
    input_r, input_z, input_n = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return n + z * (hx - n), torch.cat([r, z, n, hx, hidden_n], 1)


def _gru_backward(grad_hy, workspace, has_bias):
    r, z, n, hx, hidden_n = workspace.chunk(5, 1)
    grad_n = grad_hy * (1 - z) * (1 - n**2)
    shared = [grad_n * hidden_n * r * (1 - r), grad_hy * (hx - n) * z * (1 - z)]
    gates = torch.cat([*shared, grad_n], 1), torch.cat([*shared, grad_n * r], 1)
    return *gates, grad_hy * z, *(each.sum(0) if has_bias else None for each in gates)


KERNELS = {
    "_thnn_fused_lstm_cell": _lstm,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_backward,
    "_thnn_fused_gru_cell": _gru,
    "_thnn_fused_gru_cell_backward": _gru_backward,
}
