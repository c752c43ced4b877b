"""`mo.constrain`, and the reading of what it has attached to a parameter.

The optimizers and `mo.fit` ask `manifold_of` a parameter, and put it there by `on_manifold`.
"""

import itertools
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..compiler import memory_of, tensor_tables
from ..helpers.diagnostics import warn_user
from ..manifolds.from_geoopt import is_geoopts
from ..manifolds.internal import conform_point
from ..manifolds.layout import Layout, layout_for

_ATTRIBUTE = "_manifold_opt_constraint"  # pickled modules hold this name, and that of `_Constraint`


def constrain(module: nn.Module, name: str, manifold: Any) -> nn.Module:
    """Keep the parameter `name` of `module` on `manifold`, under `mo.optim` and `mo.fit`.

    It is projected onto the manifold now. `manifold` may be a class such as `mo.Stiefel`, whose
    sizes then come from the parameter. The constraint stays through `copy.deepcopy`, `.to()`,
    `load_state_dict` and `torch.save(module)`, and adds nothing to `state_dict`. Gives `module`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"constrain takes a module and the name of its parameter, but got a "
            f"{type(module).__name__}. For a loose tensor, put 'manifold' in its parameter group."
        )
    parameters = dict(module.named_parameters(remove_duplicate=False))
    if (parameter := parameters.get(name)) is None:
        raise ValueError(
            f"{type(module).__name__} has no parameter {name!r}. It has {list(parameters)[:20]}."
        )
    subject = f"The parameter {name!r}"
    if nn.parameter.is_lazy(parameter) or parameter.is_meta:
        raise ValueError(f"{subject} has no values yet. Call or load the model first.")
    project_in_place(layout_for(manifold, parameter, subject), parameter, subject, warn=False)
    path, _, own_name = name.rpartition(".")
    owner = module.get_submodule(path)
    owner.register_load_state_dict_post_hook(
        _Constraint(tensor_tables(owner)[0], own_name, manifold)
    )
    return module


class _Constraint:
    """A hook that marks a parameter. A copy of a module keeps its hooks, but not such marks."""

    def __init__(self, parameters: dict[str, Any], name: str, manifold: Any) -> None:
        self.__setstate__({"parameters": parameters, "name": name, "manifold": manifold})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.parameters, self.name = state["parameters"], state["name"]
        self.manifold = state["manifold"]
        _constraints[next(_numbers)] = self
        self()

    def __call__(self, *hook_arguments: object) -> None:
        if (parameter := self.parameters.get(self.name)) is not None:
            setattr(parameter, _ATTRIBUTE, self.manifold)


# In the order in which they were made, so that the latest for a parameter wins.
_constraints = weakref.WeakValueDictionary[int, _Constraint]()
_numbers = itertools.count()


def mark_again() -> None:
    """Mark all constrained parameters, since a module may replace them, as `to_empty` does."""
    for constraint in list(_constraints.values()):
        constraint()


def require_apart(parameters: Mapping[Tensor, str]) -> None:
    """Refuse parameters that share memory, since only one of their steps would count.

    The values of `parameters` are their names, for the error.
    """
    dense = (x for x in parameters if memory_of(x) and x.is_contiguous() and x.numel())
    for a, b in itertools.pairwise(sorted(dense, key=Tensor.data_ptr)):
        if memory_of(a) == memory_of(b) and b.data_ptr() < a.data_ptr() + a.nbytes:
            raise ValueError(
                f"Two parameters share their memory: {parameters[a]} and {parameters[b]}. To tie "
                "them, let both modules hold one parameter, as in decoder.weight = encoder.weight."
            )


def manifold_of(parameter: Tensor) -> Any:
    """What `constrain` or geoopt has attached to it, or None."""
    own = vars(parameter)
    if _ATTRIBUTE in own or "manifold" not in own:
        return own.get(_ATTRIBUTE)
    return own["manifold"] if is_geoopts(own["manifold"]) else None


def on_manifold(layout: Layout, weight: Tensor, name: str, *, warn: bool = True) -> Tensor:
    """A copy of `weight` in float32 at least, which is projected if it is off its manifold."""
    M, weight = layout.manifold, weight.detach().as_subclass(Tensor)
    if M.has_complex_points and not weight.is_complex():
        raise TypeError(f"{name} is real, but {M} is complex. Give it a complex dtype.")
    point = layout.point(weight.float() if is_half(weight) else weight)
    point = conform_point(M, point.clone(memory_format=torch.contiguous_format), name)
    if point.isfinite().all() and not M.contains(point):
        point = M.project_point(point).detach()
        if warn and not _is_rounding_of(weight, layout.weight(point)):
            warn_user(f"{name} is not on {M}, and is projected onto it.", UserWarning)
    return layout.weight(point)


def project_in_place(layout: Layout, parameter: Tensor, name: str, *, warn: bool = True) -> None:
    if not _is_rounding_of(parameter, placed := on_manifold(layout, parameter, name, warn=warn)):
        parameter.data.copy_(placed)


def _is_rounding_of(weight: Tensor, precise: Tensor) -> bool:
    """Whether `weight` is `precise` in half precision, and so as near its manifold as it can be."""
    eps = torch.finfo(weight.dtype).eps
    return is_half(weight) and bool((precise - weight.detach()).norm() <= eps * precise.norm())


def is_half(weight: Tensor) -> bool:
    return weight.dtype in (torch.bfloat16, torch.float16)
