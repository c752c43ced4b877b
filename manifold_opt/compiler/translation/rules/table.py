"""The table from an ATen operator's name to its rule."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

from ...ir.term import Scalar, Term

F = TypeVar("F", bound=Callable[..., Any])

Accepts = Literal["floats", "numbers", "any dtype", "sparse"]

_OPERANDS = Term, Scalar


class Rule(NamedTuple):
    """`function(out, *args, **kwargs)` gives the operator's results, or None to decline.

    `out` has the type of the first result, and no value. Results are cast, and reshaped or
    broadcast, to the recorded types, so a rule can ignore `dtype` and `keepdim`. If they do not fit
    those types, the operator stays a call of torch.
    """

    function: Callable[..., Any]
    accepts: Accepts


RULES: dict[str, Rule] = {}
COMPLEX_RULES: dict[str, Rule] = {}
"""For operators that have a complex tensor among their arguments or results."""


def rule(*names: str, accepts: Accepts = "numbers") -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names, Rule(function, accepts)))
        return function

    return register


def call_converted(
    function: Callable[..., Any],
    convert: Callable[[Term, Term | Scalar], Any],
    out: Term,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call `function` with `convert(out, x)` in the place of each tensor and number x."""
    if kwargs:
        kwargs = {k: convert(out, x) if type(x) in _OPERANDS else x for k, x in kwargs.items()}
    return function(*[convert(out, x) if type(x) in _OPERANDS else x for x in args], **kwargs)


def formula(*names: str, accepts: Accepts = "floats") -> Callable[[F], F]:
    """A rule without `out`, whose tensors and numbers all arrive in the result's dtype."""

    def register(function: F) -> F:
        def promoted(out: Term, *args: Any, **kwargs: Any) -> Any:
            return call_converted(function, Term.coerce, out, args, kwargs)

        rule(*names, accepts=accepts)(promoted)
        return function

    return register
