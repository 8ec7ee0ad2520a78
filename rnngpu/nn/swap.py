"""Swaps stock recurrent modules for rnngpu's, and back, by changing each one's class.

The module stays the same object, so its parameters, hooks and every reference to it stay too.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.nn.utils import parametrize

from rnngpu import nn
from rnngpu.nn.cells import SingleStep
from rnngpu.nn.layers import Layer

Model = TypeVar("Model", bound=Module)

_OURS: dict[type[Module], Any] = {
    getattr(torch.nn, name): getattr(nn, name) for name in nn.__all__ if name != "Recurrent"
}


def accelerate(model: Model) -> Model:
    """Turns each stock recurrent layer and cell of `model` into rnngpu's, in place.

    Parameters and hooks are kept. A module with a `forward` of its own is left alone.
    """
    for _, module in _named_modules(model):
        for stock, ours in _OURS.items():
            if _runs_forward_of(module, stock):
                current = parametrize.type_before_parametrizations(module)
                _set_class(module, ours if current is stock else _accelerated(current, ours))
                if isinstance(module, Layer):
                    _unflatten(module, model)
    return model


def restore(model: Model) -> Model:
    """Turns each rnngpu layer and cell of `model` into stock torch's, in place.

    A module with a `forward` of its own is left alone. If stock torch cannot express some layer,
    raises `ValueError` and changes nothing.
    """
    for name, module in _named_modules(model):
        if isinstance(module, nn.Recurrent):
            raise ValueError(
                f"cannot restore {name or 'the model'}: torch.nn has no layer of the cell "
                f"{module.cell.name}"
            )
    swaps = [
        (module, _stock_class(name or "the model", module, stock))
        for name, module in _named_modules(model)
        for stock, ours in _OURS.items()
        if isinstance(module, (Layer, SingleStep)) and _runs_forward_of(module, ours)
    ]
    for module, target in swaps:
        _set_class(module, target)
        if isinstance(module, torch.nn.RNNBase):
            module._init_flat_weights()
    return model


def _named_modules(model: Module) -> list[tuple[str, Module]]:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return list(model.named_modules())


def _runs_forward_of(module: Module, kind: type[Module]) -> bool:
    inherited = type(module).forward is kind.forward and "forward" not in vars(module)
    return isinstance(module, kind) and inherited


def _unflatten(layer: Layer, model: Module) -> None:
    """Moves the weights out of cuDNN's buffer, where some are misaligned and none can be saved
    alone. A buffer that holds other parameters too is not cuDNN's."""
    own = {weight for weight in layer.parameters(recurse=False) if weight.is_cuda}
    buffers = {weight.untyped_storage() for weight in own}
    if len(own) < 2 or len(buffers) > 1:
        return
    others = (other for other in model.parameters() if other.is_cuda and other not in own)
    if not any(
        other.layout is torch.strided and other.untyped_storage() in buffers for other in others
    ):
        for weight in own:
            weight.data = weight.data.clone()


def _stock_class(name: str, module: Layer | SingleStep, stock: type[Module]) -> type[Module]:
    if options := module._options_beyond_stock():
        lacking = " or ".join(options)
        raise ValueError(f"cannot restore {name}: torch.nn.{stock.__name__} has no {lacking}")
    current = parametrize.type_before_parametrizations(module)
    if current is _OURS[stock]:
        return stock
    if "_before_accelerate" not in vars(current):
        raise ValueError(
            f"cannot restore {name}: its class {current.__name__} derives from "
            f"rnngpu.nn.{stock.__name__}, and has no stock twin"
        )
    original: type[Module] = vars(current)["_before_accelerate"]
    return original


def _set_class(module: Module, target: type[Module]) -> None:
    if parametrize.is_parametrized(module):
        # torch keeps the weights' properties on a class of its own, directly over the module's.
        target = type(f"Parametrized{target.__name__}", (target,), dict(vars(type(module))))
    module.__class__ = target


@lru_cache(maxsize=256)
def _accelerated(subclass: type, ours: type) -> type[Module]:
    """A user's subclass of a stock module, with rnngpu's between the two."""

    def reduce(module: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (subclass, ours), module.__getstate__()

    members = {"_before_accelerate": subclass, "__reduce_ex__": reduce}
    return type(subclass.__name__, (subclass, ours), members)


def _blank(subclass: type, ours: type) -> Module:
    """Pickles name this function, since they cannot name a class that is made at run time."""
    return object.__new__(_accelerated(subclass, ours))
