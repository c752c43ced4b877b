"""Lets a function differentiate through tensors that were made under `torch.inference_mode`.

Autograd refuses to save those. After a refusal, the driver tries again under `CopyingInference`.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...helpers.trees import leaves, map_leaves


def is_about_inference(error: RuntimeError) -> bool:
    """torch has no type for this error."""
    return "Inference tensors cannot be saved for backward" in str(error)


class CopyingInference(TorchFunctionMode):
    """Gives an ordinary copy to each op that autograd follows. A program makes it only once."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensors = [arg for arg in leaves((args, kwargs)) if isinstance(arg, Tensor)]
        if any(x.is_inference() for x in tensors) and any(x.requires_grad for x in tensors):
            # A write to a copy would be lost, so torch must refuse that itself.
            writes = name.startswith(("__set", "__i")) or (name[-1:] == "_" and name[-2:] != "__")
            others, kwargs = map_leaves(_ordinary, (args[writes:], kwargs))
            args = (*args[:writes], *others)
        return func(*args, **kwargs)


def _ordinary(arg: Any) -> Any:
    return arg.clone() if isinstance(arg, Tensor) and arg.is_inference() else arg
