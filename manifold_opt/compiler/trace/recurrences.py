"""torch's recurrent layers and cells in plain ops, which stand in for them on CUDA.

There torch runs a layer by cuDNN, whose op counts as random, has no second derivative, and has no
first one in eval mode. It runs a cell by a fused kernel, which is opaque to our compiler.
They also stand in for a GRU and a small LSTM on the CPU, as entries of substitutes.py.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..torch_private import is_flattening_weights

State: TypeAlias = Sequence[Tensor]  # h, and for an LSTM c
Update: TypeAlias = Callable[[Tensor, Tensor, State], State]  # from the gates of x and of h

_NARROW, _MAX_WIDTH = 64, 128  # hidden units
_MAX_GATES = 2**15  # entries in one step, beyond which oneDNN's threads pay
_IN_CACHE = 2**14  # entries
_MAX_UNROLLED = 256  # steps, each of which takes time to record


def _lstm(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    admit, keep, candidate, emit = (of_input + of_hidden).chunk(4, -1)
    c = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * c.tanh(), c


def _gru(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    x_reset, x_keep, x_new = of_input.chunk(3, -1)
    h_reset, h_keep, h_new = of_hidden.chunk(3, -1)
    candidate = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return [candidate + (x_keep + h_keep).sigmoid() * (state[0] - candidate)]


def _tanh(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    return [(of_input + of_hidden).tanh()]


def _relu(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    return [(of_input + of_hidden).relu()]


def _cell(
    update: Update,
    input: Tensor,
    hx: Tensor | State,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | State:
    state = [hx] if isinstance(hx, Tensor) else hx
    state = update(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


def _layers(update: Update, input: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Takes either form of `torch.lstm`'s arguments: a padded batch, or a packed one."""
    if isinstance(args[2], (list, tuple)):
        return _packed_layers(update, input, args[0].tolist(), *args[1:])
    *options, batch_first = args
    input = input.transpose(0, 1) if batch_first else input
    length, batch, _ = input.shape
    rows, *final = _packed_layers(update, input.flatten(0, 1), [batch] * length, *options)
    output = rows.unflatten(0, (length, batch))
    return output.transpose(0, 1) if batch_first else output, *final


def _packed_layers(
    update: Update,
    rows: Tensor,
    batch_sizes: list[int],
    hx: Tensor | State,
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """`rows` holds the inputs of one time after another, and `batch_sizes` their counts."""
    directions, finals = 1 + bidirectional, []
    count = len(parameters) // (layers * directions)
    for layer in range(layers):
        rows = F.dropout(rows, dropout) if layer and train and dropout else rows
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            w_ih, w_hh, *rest = parameters[index * count : (index + 1) * count]
            b_ih, b_hh, *projection = rest if has_biases else [None, None, *rest]
            # A GRU's reset gate scales b_hh alone. In the others one bias serves for both.
            if b_ih is not None and b_hh is not None and update is not _gru:
                b_ih, b_hh = b_ih + b_hh, None
            order = -1 if direction else 1
            state: State = [part[index] for part in ([hx] if isinstance(hx, Tensor) else hx)]
            steps = []
            for gates in _gates_of_inputs(rows, batch_sizes, w_ih, b_ih, order):
                # Packed sequences are sorted by length, so those that have this time come first.
                active = [part[: len(gates)] for part in state]
                h, *others = update(gates, F.linear(active[0], w_hh, b_hh), active)
                steps.append(h := F.linear(h, *projection) if projection else h)
                state = list(map(_with_first_rows, state, [h, *others]))
            outputs.append(torch.cat(steps[::order]))
            finals.append(state)
        rows = torch.cat(outputs, -1)
    return rows, *map(torch.stack, zip(*finals, strict=True))


def _gates_of_inputs(
    rows: Tensor, batch_sizes: list[int], weight: Tensor, bias: Tensor | None, order: int
) -> Iterator[Tensor]:
    """Of one time after another. A CPU takes only as many at once as stay in its cache."""
    span = max(1, _IN_CACHE // (batch_sizes[0] * len(weight))) if rows.is_cpu else len(batch_sizes)
    blocks = [batch_sizes[start : start + span] for start in range(0, len(batch_sizes), span)]
    pairs = zip(rows.split_with_sizes([*map(sum, blocks)]), blocks, strict=True)
    for block, sizes in [*pairs][::order]:
        yield from F.linear(block, weight, bias).split_with_sizes(sizes)[::order]


def _with_first_rows(old: Tensor, rows: Tensor) -> Tensor:
    return rows if len(rows) == len(old) else torch.cat([rows, old[len(rows) :]])


IN_PLAIN_OPS: dict[Any, Callable[..., Any]] = {
    torch.lstm: functools.partial(_layers, _lstm),
    torch.gru: functools.partial(_layers, _gru),
    torch.rnn_tanh: functools.partial(_layers, _tanh),
    torch.rnn_relu: functools.partial(_layers, _relu),
    torch.lstm_cell: functools.partial(_cell, _lstm),
    torch.gru_cell: functools.partial(_cell, _gru),
}


def small_lstm(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """On the CPU torch hands a float32 LSTM to oneDNN, whose op pays only for a large layer."""
    is_padded = not kwargs and input.ndim == 3 and input.numel() > 0
    if is_padded and input.is_cpu and input.dtype == torch.float32:
        (_, c), *_, batch_first = args
        runs, batch, width = c.shape  # one run for each layer and direction
        # Each step adds to the weights' whole gradient, which a wide layer must spread over rows.
        is_small = width <= max(_NARROW, min(_MAX_WIDTH, 4 * batch))
        is_small &= 4 * batch * width <= _MAX_GATES or batch * width**2 <= _NARROW**3
        is_short = runs * input.shape[1 if batch_first else 0] <= _MAX_UNROLLED
        if is_small and is_short and not torch.is_autocast_enabled("cpu"):
            return _layers(_lstm, input, *args)
    return torch.lstm(input, *args, **kwargs)


def functional_gru(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """On the CPU torch's own steps write into parts of their gates, which compiles to copies."""
    is_padded = not kwargs and input.ndim == 3 and input.numel() > 0
    if is_padded and input.is_cpu and not torch.is_autocast_enabled("cpu"):
        return _layers(_gru, input, *args)
    return torch.gru(input, *args, **kwargs)


def plain_recurrence(func: Any, args: Sequence[Any]) -> Callable[..., Any] | None:
    """What to call in the place of `func`, if anything."""
    if func is Tensor.data_ptr and is_flattening_weights():
        # It would move the weights, which may be parts of x, into one buffer for cuDNN. It leaves
        # alone weights that seem to share their memory.
        return lambda tensor: 0
    return IN_PLAIN_OPS[func] if func in IN_PLAIN_OPS and args and args[0].is_cuda else None


class PlainRecurrences(TorchFunctionMode):
    """Gives the user's functions the same derivatives when they run unrecorded."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (plain_recurrence(func, args) or func)(*args, **(kwargs or {}))
