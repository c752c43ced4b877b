"""Fitting a model in place: `fit` turns parameters and closures into a request, and solves it.

The closures first run with stand-ins for the parameters, which can be compiled. If the examination
finds that wrong, they run on the model itself, in Python.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ..compiler import hooks_of, memory_of
from ..driver.entry import Solver, make_request, solve_once
from ..driver.loaded_batches import with_own_containers
from ..driver.minibatches import example_args
from ..driver.options import Edit, Request
from ..driver.result import Result
from ..driver.solve import with_inference_tensors
from ..helpers.diagnostics import Diagnostic, warn_user
from ..helpers.matmul_precision import in_users_modes
from ..helpers.trees import Tree, leaves
from ..manifolds import Manifold
from ..problem import Iterate, Needs
from ..problem.functions import Function
from ..solvers import trust_regions
from .examination import compare_far_off, examine, point_around
from .in_place import Generators, InPlace, is_same, tensors_in, weights_for
from .lookups import TooFewSlots, with_dense_lookups
from .parameters import Model, Name, Parameters
from .standing_in import NeedsPlainBackward, call_with, modules_run_by
from .training import Trainer, UnforeseenWrite, UsedWhole, sparse_weights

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
    manifolds: Mapping[Name, Manifold | type[Manifold]] | None = None,
    **options: Any,
) -> Result:
    """Minimise `loss(*args)` over `parameters`, and write the solution into them.

    `parameters` is a module, or a list or dict of leaf tensors; those that do not require grad stay
    as they are. `loss` reads them as it always does, and does not call `backward`. `manifolds` maps
    names, patterns such as "*.weight", or positions in the list to the manifolds that those
    parameters must stay on, or to their classes. It adds to what `mo.constrain` and geoopt's
    `ManifoldParameter` say. Other options are the solver's. `learning_rate` and `penalty`
    may be dicts as `manifolds` is, and `equality` and `inequality` are closures as `loss` is. The
    result's point is a dict by name. A callback finds the current point in the parameters too, and
    the solve goes on from what it writes to them.
    """
    if isinstance(options.get("weight_decay"), (list, tuple, Mapping)):
        raise TypeError("fit takes one number as weight_decay. For several, use mo.optim's groups.")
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
        if name in ("fixed", "bounds") and value is not None:
            raise TypeError(
                f"fit takes no {name}=. Call the solver itself to pass it. To hold a whole "
                "parameter, call its requires_grad_(False)."
            )
        if name in _TAKE_POINTS or (name == "hess" and callable(value)):
            raise TypeError(f"fit takes no {name}=. Call the solver itself to pass one.")
    rates = options.get("learning_rate")
    trained = Parameters(parameters, manifolds or {}, rates if isinstance(rates, Mapping) else {})
    if options.get("penalty") is not None:
        trained, options["penalty"] = trained.with_penalty(options["penalty"])
    loss = loss if options.get("data") is None else with_own_containers(loss)
    return _Fit(parameters, trained, solver, loss, options).solve()


class _Fit:
    """One call of `fit`. It is also the `Examiner` of its request."""

    def __init__(
        self,
        parameters: Model,
        trained: Parameters,
        solver: Solver,
        loss: Function,
        options: dict[str, Any],
    ) -> None:
        self._trained, self._solver, self._options = trained, solver, options
        self._loss = self._users_loss = loss
        self._constraints = {
            n: f for n in ("equality", "inequality") if callable(f := options.get(n))
        }
        self._callback = options.get("callback")
        self._request, self._start = self._new_request(), trained.start()
        self._example: tuple[Any, ...] | None = None
        self._edit: Edit | None = None
        self._in_python: Diagnostic | None = None
        self._is_examined = self._is_compared = self._reads_buffers = self._is_in_callback = False
        self._trainer = Trainer(self._request)
        if not isinstance(parameters, nn.Module):
            with self._generators():
                parameters = modules_run_by(self._example_loss(), trained.tensors)
        self._model = InPlace(trained, parameters)

    def _new_request(self) -> Request:
        options = self._options | {n: self._of_point(f) for n, f in self._constraints.items()}
        if callable(self._callback):
            options["callback"] = self._call_back
        rates = options.get("learning_rate")
        known = inspect.signature(self._solver).parameters if isinstance(rates, Mapping) else {}
        if isinstance(rates, Mapping) and "learning_rate" in known:
            default, keys = known["learning_rate"].default, self._trained.rate_keys
            options["learning_rate"] = [default if key is None else rates[key] for key in keys]
        if any(self._trained.is_idle):
            decay = options["weight_decay"]
            options["weight_decay"] = [0 if is_idle else decay for is_idle in self._trained.is_idle]
        cost = self._of_point(self._loss)
        return make_request(self._solver, self._trained.manifold, cost, None, options)

    def solve(self) -> Result:
        generators = self._generators()
        if sparse_weights(self._model.module):
            self._look_for_tables()
        if Needs.PENALTY in self._request.method.needs and self._request.options.group is None:
            self._look_for_idle_parameters()
        try:
            while True:
                try:
                    result = self._written(solve_once(self._completed_request(), self._start))
                    diagnostics = *result.diagnostics, *self._trainer.doubts
                    return dataclasses.replace(result, diagnostics=diagnostics)
                except NeedsPlainBackward as needed:
                    if not self._look_for_tables():
                        self._in_python = needed.diagnostic
                except (TooFewSlots, UnforeseenWrite, UsedWhole) as change:
                    so_far = vars(change).get("result")
                    self._trainer.adapt_to(change, self._trained, has_begun=so_far is not None)
                    if so_far:
                        self._resume_from(so_far)
                        continue
                generators.restore()  # so that the minibatches come in the same order
        except BaseException as error:
            if isinstance(so_far := vars(error).get("result"), Result):
                vars(error)["result"] = self._written(so_far)
            raise
        finally:
            del self._request  # which refers to this, and would keep a copy of the model alive

    def _completed_request(self) -> Request:
        request = self._request._replace(in_python=self._in_python)
        if self._callback is not None:
            request = request._replace(take_edit=self._take_edit)
        changes_buffers = bool(self._model.buffers) and self._changes_buffers()
        if changes_buffers:
            request = request._replace(
                update_buffers=self._update_buffers, buffers=self._model.buffers
            )
        if self._in_python:
            self._trainer.make_dense(self._trained, "the loss needs plain backward")
            return request
        # A repeated call skips the recording and the examination, and would not notice these.
        if changes_buffers or any(map(hooks_of, self._trained.tensors)):
            self.examine(self._example_args())
        request = request._replace(examiner=self)
        return self._trainer.completed(request, self._model, self._users_loss)

    def _look_for_tables(self) -> bool:
        """Whether it has now found sparse lookups, which change the point and the loss."""
        with self._generators():
            if not self._trainer.finds_lookups(self._model, self._example_loss()):
                return False
        self._loss = with_dense_lookups(self._loss)
        self._constraints = {n: with_dense_lookups(f) for n, f in self._constraints.items()}
        self._rearrange(self._trained.with_tables(self._trainer.slots))
        return True

    def _look_for_idle_parameters(self) -> None:
        """torch decays none that has no gradient."""
        with self._generators(), self._model.kept():
            outputs = tensors_in(self._example_loss()())
            self._model.backward(outputs, weights_for(outputs), keep_graph=False)
            idle = [tensor for tensor in self._trained.tensors if tensor.grad is None]
        if idle:
            self._rearrange(self._trained.with_idle(idle))

    def _rearrange(self, trained: Parameters) -> None:
        old, self._trained = self._trained, trained
        values = dict(zip(old.tensors, old.values(self._start), strict=True))
        self._start = self._trained.point_of([values[x] for x in self._trained.tensors])
        self._model = InPlace(self._trained, self._model.module)
        self._request, self._is_examined, self._is_compared = self._new_request(), False, False

    def _resume_from(self, result: Result) -> None:
        options = dataclasses.replace(self._request.options, resume=result)
        self._request = self._request._replace(options=options)

    def may_capture(self, tensors: Sequence[Tensor]) -> bool:
        return set(map(memory_of, self._trained.tensors)).isdisjoint(map(memory_of, tensors))

    def examine(self, args: tuple[Any, ...]) -> None:
        if self._is_examined:
            return
        needs, check = self._request.method.needs, self._request.options.check
        for closure in self._closures(args):
            self._reads_buffers |= examine(
                self._model, closure, self._start, needs=needs, compare=check
            )
        self._is_examined = True

    def repeats(self, args: tuple[Any, ...], probe: Iterate | None) -> bool:
        if self._is_compared:
            return False
        needs, (loss, *constraints) = self._request.method.needs, self._closures(args)
        probe = None if Needs.RESIDUALS in needs else probe  # its cost is not what the loss gives
        is_repeated = compare_far_off(self._model, loss, self._start, needs, probe)
        for closure in constraints:
            compare_far_off(self._model, closure, self._start, needs, None)
        self._is_compared = True
        return is_repeated

    def _closures(self, args: tuple[Any, ...]) -> list[Callable[[], Any]]:
        closures = self._loss, *self._constraints.values()
        return [functools.partial(in_users_modes, closure, *args) for closure in closures]

    def _of_point(self, closure: Function) -> Function:
        def function(point: Tree, *args: Any) -> Any:
            model, bound = self._model, functools.partial(closure, *args)
            if self._in_python:
                return model.as_function(bound, point)
            values = self._trained.values(point) + [buffer.clone() for buffer in model.buffers]
            return call_with(bound, model.module, self._trained.tensors + model.buffers, values)

        vars(function)["__wrapped__"] = closure  # so that messages name the user's function
        return function

    def _generators(self) -> Generators:
        options = self._request.options
        own = options.generator, getattr(options.data, "generator", None)
        return Generators(self._trained.tensors[0].device, own)

    def _example_args(self) -> tuple[Any, ...]:
        if self._example is None:
            with self._generators():
                self._example = example_args(self._request.options, self._trained.tensors[0].device)
        return self._example

    def _example_loss(self) -> Callable[[], Any]:
        return functools.partial(self._loss, *self._example_args())

    # Buffers.

    def _changes_buffers(self) -> bool:
        points = [self._start]
        if self._in_python:  # an average of the weights may be at rest at the start
            points.append(point_around(self._trained, self._start))
        with self._generators():
            after = functools.partial(self._model.buffers_after, self._example_loss())
            return any(after(x, with_backward=bool(self._in_python)) is not None for x in points)

    def _update_buffers(self, point: Tree, args: tuple[Any, ...]) -> bool:
        loss, model = functools.partial(in_users_modes, self._loss, *args), self._model
        if values := model.buffers_after(loss, point, with_backward=bool(self._in_python)):
            for buffer, value in zip(model.buffers, values, strict=True):
                if not is_same(buffer, value):
                    buffer.data.copy_(value)
        return self._reads_buffers and not self._in_python

    # The model's part in results.

    def _written(self, result: Result) -> Result:
        if self._is_in_callback:  # it has raised, and the model keeps what it wrote before that
            point = self._trained.point_of(self._trained.tensors)
            result = dataclasses.replace(result, point=point)
        return dataclasses.replace(result, point=self._trained.write(result.point))

    def _call_back(self, result: Result) -> Any:
        assert self._callback is not None
        trained, model = self._trained, self._model
        result, point = self._written(result), trained.point_of(trained.tensors)
        frozen = [tensor for tensor in model.module.parameters() if not tensor.requires_grad]
        data = {tensor: tensor.detach().clone() for tensor in frozen + model.buffers}
        self._is_in_callback = True
        watched = trained.tensors + frozen
        flags = [tensor.requires_grad for tensor in watched]
        modes = [module.training for module in model.module.modules()]
        answer = self._callback(result)
        is_recorded = result.backend != "eager" and not self._in_python
        if not answer and is_recorded and modes != [x.training for x in model.module.modules()]:
            warn_user(
                "The callback has called train() or eval() on a module, but the compiled loss "
                "keeps the mode in which fit was called. Return True, and call fit again.",
                RuntimeWarning,
            )
        if not answer and flags != [tensor.requires_grad for tensor in watched]:
            warn_user(
                "The callback has frozen or unfrozen a parameter, but fit goes on training those "
                "that required grad when it was called. Return True, and call fit again.",
                RuntimeWarning,
            )
        has_moved = not all(map(is_same, leaves(point), leaves(trained.point_of(trained.tensors))))
        changes_data = not all(map(is_same, data, data.values()))
        if self._request.options.group is not None:
            if has_moved:
                raise ValueError(
                    "The callback writes to the parameters, which a solve with group= cannot "
                    "follow. Return True, change them on every rank, and call fit again."
                )
        elif has_moved or changes_data:
            self._edit = Edit(self._point_in_model() if has_moved else None, changes_data)
        self._is_in_callback = False
        return answer

    def _point_in_model(self) -> Tree:
        for tensor in self._trained.tensors:
            if not tensor.isfinite().all():
                raise ValueError(
                    f"The callback has written NaN or infinity to {self._trained.name_of(tensor)}. "
                    "Write finite values, or return True to stop."
                )
        return self._trained.start()

    def _take_edit(self) -> Edit | None:
        edit, self._edit = self._edit, None
        return edit
