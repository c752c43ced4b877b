"""Whether a recording has the same derivatives as eager torch.

It may not. It runs the substitutes, and under a dispatch mode torch derives some ops by other
formulas, as it does `det`, `prod` and `cumprod`. Staging asks `derives_as_eager`, and otherwise
tests the Hessian product `as_when_recorded`, which takes several times as long.
"""

from ..torch_private import Operator
from .recorder import Recorder
from .substitutes import SUBSTITUTES

_SUBSTITUTED = {function.__name__ for function in SUBSTITUTES}

# Besides the pointwise ops. A mode changes at most where their derivatives are stored.
_ONE_FORMULA = (
    {"mm", "bmm", "mv", "dot", "vdot", "addmm", "addmv", "baddbmm", "convolution"}
    | {"sum", "mean", "var", "cumsum", "amax", "amin", "logsumexp", "linalg_vector_norm"}
    | {"any", "all", "argmax", "argmin", "sort", "topk", "linalg_cross", "masked_fill", "where"}
    | {"linalg_cholesky_ex", "linalg_solve_triangular", "linalg_inv_ex", "_linalg_check_errors"}
    | {"cat", "stack", "flip", "roll", "repeat", "tril", "triu", "diag_embed", "constant_pad_nd"}
    | {"index", "index_put", "_index_put_impl", "index_select", "index_add", "embedding"}
    | {"gather", "scatter", "scatter_add", "nonzero", "copy", "_to_copy", "complex"}
    | {"zeros", "ones", "full", "empty", "empty_strided", "eye", "arange", "linspace"}
    | {"zeros_like", "ones_like", "full_like", "empty_like", "scalar_tensor", "zero", "fill"}
    | {"new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided"}
    | {"gelu", "leaky_relu", "elu", "softplus", "hardtanh", "threshold", "log_sigmoid_forward"}
    | {"_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"}
    | {"mse_loss", "huber_loss", "smooth_l1_loss", "nll_loss_forward"}
    | {"native_layer_norm", "native_group_norm", "avg_pool2d", "max_pool2d_with_indices"}
)


def derives_as_eager(recorder: Recorder) -> bool:
    """Of all that it has recorded. An op that is not known counts as differing."""
    has_substitute = not _SUBSTITUTED.isdisjoint(recorder.function_names)
    return not has_substitute and all(map(_has_one_formula, recorder.operators))


def _has_one_formula(operator: Operator) -> bool:
    name = operator.name.removesuffix("_")
    # A backward op comes with its forward op, which decides.
    is_known = operator.is_pointwise or name in _ONE_FORMULA or name.endswith("_backward")
    return is_known and operator.namespace == "aten"
