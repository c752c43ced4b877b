"""Fitting a model in place."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..driver.entry import Solver, make_request, solve_once
from ..driver.minibatches import example_args
from ..driver.result import Result
from ..driver.solve import with_inference_tensors
from ..helpers.trees import Tree
from ..manifolds import Manifold
from ..problem.functions import Function
from ..solvers import trust_regions
from .parameters import Model, Name, Parameters
from .standing_in import call_with, modules_run_by

_TAKE_POINTS = {
    "grad",
    "x0",
    "riemannian_gradient",
    "riemannian_hessian",
    "preconditioner",
    "jacobian",
}


@with_inference_tensors
def fit(
    parameters: Model,
    loss: Callable[..., Tensor],
    *,
    solver: Solver = trust_regions,
    manifolds: Mapping[Name, Manifold] | None = None,
    **options: Any,
) -> Result:
    """Minimise `loss(*args)` over `parameters`, and write the solution into them.

    `parameters` is a module, or a list or dict of leaf tensors; those that do not require grad stay
    as they are. `loss` reads them as it always does, and does not call `backward`. `manifolds` maps
    names, patterns such as "*.weight", or positions in the list to the manifolds that those
    parameters must stay on. Other options are the solver's; `equality` and `inequality` are
    closures as `loss` is. The result's point is a dict by name. A callback finds the current point
    in the parameters too.
    """
    if not callable(loss):
        raise TypeError("loss must be a function, as in lambda: F.mse_loss(model(X), y).")
    for name, value in options.items():
        if name == "manifold":
            raise TypeError("fit has no option 'manifold'. Did you mean 'manifolds'?")
        if name in ("batch", "differentiable") and value not in (False, None):
            raise TypeError(
                f"fit takes no {name}=, since it writes one solution into the parameters. Call the "
                "solver itself, with torch.func.functional_call. For minibatches, use batch_size=."
            )
        if name in _TAKE_POINTS or (name == "hess" and callable(value)):
            raise TypeError(f"fit takes no {name}=. Call the solver itself to pass one.")
    trained = Parameters(parameters, manifolds or {})

    def evaluate(closure: Function, point: Tree, copies: list[Tensor], args: Any) -> Any:
        originals, values = trained.tensors + buffers, trained.values(point) + copies
        return call_with(lambda: closure(*args), module, originals, values)

    def of_point(closure: Function) -> Function:
        def function(point: Tree, *args: Any) -> Any:
            return evaluate(closure, point, [buffer.clone() for buffer in buffers], args)

        vars(function)["__wrapped__"] = closure  # so that messages name the user's function
        return function

    def written(result: Result) -> Result:
        return dataclasses.replace(result, point=trained.write(result.point))

    for name in ("equality", "inequality"):
        if callable(options.get(name)):
            options[name] = of_point(options[name])
    if callable(callback := options.get("callback")):
        options["callback"] = lambda result: callback(written(result))
    request = make_request(solver, trained.manifold, of_point(loss), None, options)
    start = trained.start()
    example = functools.cache(lambda: example_args(request.options, start[0].device))
    module = (
        parameters
        if isinstance(parameters, nn.Module)
        else modules_run_by(lambda: loss(*example()))
    )
    buffers = list(module.buffers())

    def buffers_after(point: Tree, args: tuple[Any, ...]) -> list[Tensor]:
        copies = [buffer.clone() for buffer in buffers]
        evaluate(loss, [part.clone() for part in point], copies, args)
        return [copy.detach() for copy in copies]

    def update_buffers(point: Tree, args: tuple[Any, ...]) -> None:
        for buffer, value in zip(buffers, buffers_after(point, args), strict=True):
            buffer.data.copy_(value)

    if buffers and not all(map(torch.equal, buffers, buffers_after(start, example()))):
        request = request._replace(after_accepted_step=update_buffers, buffers=buffers)

    try:
        return written(solve_once(request, start))
    except BaseException as error:
        if isinstance(result := vars(error).get("result"), Result):
            vars(error)["result"] = written(result)
        raise
