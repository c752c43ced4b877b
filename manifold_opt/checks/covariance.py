"""`covariance`: the uncertainty of a least-squares solution, which users ask for after a solve.

Residuals and a point go in. (JᵀJ)⁻¹, or some blocks on its diagonal, come out, in the coordinates
of `M.to_coordinates`. It compiles no program.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler import NotSparse, ToolchainError
from ..driver.call import is_numpy
from ..driver.entry import make_request
from ..driver.options import Options, Request
from ..driver.solve import with_inference_tensors
from ..helpers.diagnostics import SlowPathWarning, warn_user
from ..helpers.matmul_precision import in_full_precision
from ..helpers.trees import Tree, leaves, map_leaves, to_numpy, to_vector, variable
from ..manifolds import Manifold
from ..manifolds.blocks import Blocks
from ..manifolds.copies import coordinates_of_copies, name_parts
from ..manifolds.foreign import as_manifold
from ..manifolds.real_view import RealView, real_view
from ..manifolds.restricted import Restricted, fixed_masks, unrestricted
from ..problem import Needs
from ..problem.conversion import converted_if_needed
from ..problem.differences import MAX_DIFFERENCED_ENTRIES
from ..problem.functions import Arguments, Function, Functions, Hessian, as_solvers_call
from ..problem.live import LiveOracle
from ..solvers import levenberg_marquardt
from ..staging.comparisons import Comparisons
from .jacobian import Jacobian
from .marginals import Singular, by_autograd, by_solvers_program
from .points import checked_point

_FEW_COORDINATES, _QUICK_DENSE_DIM, _MAX_DENSE_DIM = 200, 1000, 10_000
_MAX_JACOBIAN_ENTRIES = 250_000_000  # 2 GB


@in_full_precision
@with_inference_tensors
def covariance(
    M: Manifold,
    residuals: Function,
    x: Tree,
    *,
    args: Sequence[Any] = (),
    fixed: Tree = None,
    blocks: Tree = None,
    robust: Any = None,
    robust_scale: Any = 1.0,
) -> Tree:
    """(JᵀJ)⁻¹ for the Jacobian J of `residuals(x, *args)`, in the coordinates of `to_coordinates`.

    It is not scaled by the variance of the residuals. `fixed`, `robust` and `robust_scale` are
    those of `levenberg_marquardt`, and fixed parts have rows and columns of 0. With `blocks`, a
    list of copies, it gives a stack of their marginals. For a `Product`, both are trees.

    Raises `ValueError` if the residuals leave some part of x undetermined.
    """
    given = as_manifold(M)
    functions = Functions(residuals, robust=robust, robust_scale=robust_scale)
    chosen = None if blocks is None else coordinates_of_copies(given, blocks)
    with torch.inference_mode(False), torch.enable_grad():
        M, point = real_view(given), checked_point(given, x)
        like = leaves(point)[0]
        moving = M if fixed is None else Restricted(M, fixed_masks(M, fixed, like.device))
        is_free = _is_free(M, moving, point)
        oracle = functools.partial(_oracle, given, moving, functions, args, point, is_numpy(x))
        if blocks is None:
            found = _dense(M, oracle(), point, is_free).to(like)
            return found.numpy() if is_numpy(x) else found
        groups = [torch.atleast_2d(each) for each in leaves(chosen) if each is not None]
        options = {"args": args, "fixed": fixed, "robust": robust, "robust_scale": robust_scale}
        request = make_request(levenberg_marquardt, given, residuals, None, options)
        stacks = iter(_marginals(request, moving, oracle, point, is_free, groups))

    def shaped(group: Tensor | None) -> Any:
        if group is None:
            return None
        stack = next(stacks).to(like).reshape(*group.shape, group.shape[-1])
        return to_numpy(stack) if is_numpy(x) else stack

    return map_leaves(shaped, chosen)


def _marginals(
    request: Request,
    moving: Manifold,
    make_oracle: Callable[[], LiveOracle],
    x: Tree,
    is_free: Tensor,
    groups: list[Tensor],
) -> list[Tensor]:
    """For each group, a stack of marginals: one for the coordinates in each of its rows."""
    M, oracle, why = unrestricted(moving), functools.cache(make_oracle), None
    if M.dim > _FEW_COORDINATES and is_free.any():
        try:
            found = by_solvers_program(request, moving, x, is_free, groups)
            return found or by_autograd(moving, oracle().vector_function, x, is_free, groups)
        except Singular as error:
            if M.dim > _QUICK_DENSE_DIM:  # else QR decides, which has twice the digits
                raise (_unused_error if error.is_unused else _gauge_error)(
                    M, error.coordinates
                ) from None
        except (NotSparse, ToolchainError) as error:
            why = str(error).rstrip(".")
    whole = _dense(M, oracle(), x, is_free, why)
    return [whole[group[:, :, None], group[:, None, :]] for group in groups]


def _oracle(
    given: Manifold,
    moving: Manifold,
    functions: Functions,
    args: Sequence[Any],
    x: Tree,
    may_take_numpy: bool,
) -> LiveOracle:
    """An oracle for the residuals, which takes differences if autograd cannot follow them."""
    M, args = real_view(given), Options(args=args).args

    def oracle(functions: Functions, takes_numpy: bool = False) -> LiveOracle:
        functions = as_solvers_call(functions, given, takes_numpy)
        functions, own = converted_if_needed(functions, M, x, args)
        return LiveOracle(M, functions, Arguments(own).values, Needs.RESIDUALS | Needs.GRADIENT)

    # The weights of a robust loss count as constants, so differences of those would disagree.
    plain, takes_numpy = oracle(Functions(functions.cost)), False
    try:
        found = plain.vector_function.value(variable(x))
    except (RuntimeError, TypeError, AttributeError):
        if not may_take_numpy:
            raise
        found, takes_numpy = oracle(Functions(functions.cost), True).vector_function.value(x), True
    if len(faulty := (~found.isfinite()).nonzero()):
        raise ValueError(
            f"{len(faulty)} of the {len(found)} residuals are NaN or infinite at x, first number "
            f"{faulty[0, 0]}. Look for such entries in the data, and for a log or a root below 0."
        )
    live = oracle(functions, takes_numpy)
    mixed = Comparisons(moving, plain, Hessian.UNUSED).of_constraints()  # a random sum of them
    if not takes_numpy and not (len(found) and mixed.gradient_is_wrong(mixed.evaluate(x))):
        return live
    cause = "Autograd does not give the derivatives of these residuals"
    remedy = "Use torch's functions on x throughout, with no NumPy, detach or no_grad."
    if len(to_vector(x)) > MAX_DIFFERENCED_ENTRIES:
        raise ValueError(f"{cause}, and x is too large for differences. {remedy}")
    warn_user(f"{cause}, so the covariance comes from differences. {remedy}", SlowPathWarning)
    return dataclasses.replace(live, differences_jacobian=True)


def _is_free(M: Manifold, moving: Manifold, x: Tree) -> Tensor:
    """A mask of the coordinates that are not fixed.

    No basis vector spans two parts that can be fixed apart, so each is wholly free or fixed.
    """
    ones = leaves(x)[0].new_ones(M.dim)
    if moving is M:
        return ones.bool()
    return M.to_coordinates(x, moving.to_tangent_space(x, M.from_coordinates(x, ones))).abs() > 1e-3


def _dense(
    M: Manifold, live: LiveOracle, x: Tree, is_free: Tensor, why: str | None = None
) -> Tensor:
    """The whole (JᵀJ)⁻¹, by QR, since to form JᵀJ would lose twice the digits.

    `why` is the reason that the sparse solver has refused, for the error if J is too large.
    """
    values = live.vector_function.value(x)
    if M.dim > _MAX_DENSE_DIM or M.dim * len(values) > _MAX_JACOBIAN_ENTRIES:
        remedy = "For the marginals of some copies, pass blocks=."
        raise ValueError(
            f"A whole covariance takes up to {_MAX_DENSE_DIM:,} coordinates and "
            f"{_MAX_JACOBIAN_ENTRIES:,} entries of J, but there are {M.dim:,} coordinates and "
            f"{len(values):,} residuals. "
            + (f"The sparse solver cannot take them: {why}." if why else remedy)
        )
    whole = values.new_zeros(M.dim, M.dim)
    if not len(free := is_free.nonzero()[:, 0]):
        return whole
    columns = Jacobian(M, live.vector_function, x, free).transposed().double()

    def among_all(of_free: Tensor) -> Tensor:
        return of_free.new_zeros(M.dim).index_copy(0, free, of_free)

    if (is_faulty := ~columns.isfinite().all(1)).any():
        raise ValueError(
            "The derivatives of the residuals are NaN or infinite for "
            f"{_named(M, among_all(is_faulty))}. Look for a norm, a root or an angle at 0, or "
            "hold that part by fixed=."
        )
    # How near to dependent the roundoff of J may leave columns that are dependent.
    tolerance = torch.finfo(values.dtype).eps ** (0.45 if live.differences_jacobian else 0.75)
    sizes = columns.norm(dim=1)
    units = Blocks(M, x).units(among_all(sizes))[free]
    if (is_unused := sizes <= tolerance * units).any():
        raise _unused_error(M, among_all(is_unused))
    r = torch.linalg.qr(columns.div_(units[:, None]).T, mode="r").R
    if len(r) < len(free) or not tolerance * (root := _inverse(r)).norm() < 1:
        # Damped by the tolerance, each row's length is its coordinate's share in the null space.
        damping = tolerance * torch.eye(len(free), dtype=r.dtype, device=r.device)
        shares = _inverse(torch.linalg.qr(torch.cat([r, damping]), mode="r").R).norm(dim=1)
        raise _gauge_error(M, among_all(shares > shares.max() / 1000))
    root /= units[:, None]
    inverse = root @ root.T
    whole[free[:, None], free] = ((inverse + inverse.T) / 2).to(whole)
    return whole


def _inverse(triangle: Tensor) -> Tensor:
    identity = torch.eye(len(triangle), dtype=triangle.dtype, device=triangle.device)
    inverse: Tensor = torch.linalg.solve_triangular(triangle, identity, upper=True)
    return inverse


def _unused_error(M: Manifold, is_unused: Tensor) -> ValueError:
    """The error for coordinates whose column of J is 0."""
    return ValueError(
        "JᵀJ is singular, since a variable is unused: in one direction or more, no residual "
        f"changes with {_named(M, is_unused)}. So there is no finite covariance. Hold that by "
        "fixed=, or add a residual for it. One to which robust= gives no weight does not count."
    )


def _gauge_error(M: Manifold, is_involved: Tensor) -> ValueError:
    """The error for coordinates that have a share in the null space of J."""
    return ValueError(
        "JᵀJ is singular to roundoff, since the residuals leave a gauge free: they stay the same "
        f"under some joint change of {_named(M, is_involved)}. So there is no finite covariance. "
        "Hold enough of x by fixed=, such as the first pose, or add a prior as a residual."
    )


def _named(M: Manifold, is_meant: Tensor) -> str:
    return name_parts(M.complex if isinstance(M, RealView) else M, is_meant)
