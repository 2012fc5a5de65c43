"""A rank's weight in a step, over one or several backward passes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from . import _internals
from ._device import Scale


class StepWeight:
    """Each `set` opens a part of the step; the gradient is the weighted mean of the parts.

    Autograd adds each pass to `.grad` unscaled. So `.grad` is kept in units of the open part's
    weight: it holds sum(weight * gradient) / multiplier.
    """

    def __init__(self) -> None:
        self.current = 1.0
        self.spoiled = False  # a pass raised, and left a part of its gradient behind
        self.loss_scale: Scale = 0.0  # of the last pass, if there was any
        self.was_cleared = False  # zero_grad() came between two passes
        self._given = False
        self._used = False  # a pass has run in the open part
        self._earlier = 0.0  # the weight of the closed parts
        self._unit = 1.0
        self._aside: dict[str, Tensor] = {}
        self._versions: dict[str, int] = {}

    @property
    def total(self) -> float:
        return self._earlier + (self.current if self._used else 0.0)

    @property
    def multiplier(self) -> float:
        return self._unit if self._earlier else self.current

    @property
    def accumulating(self) -> bool:
        return self._used or self._earlier > 0

    def use(self) -> None:
        self._used = True

    def set(self, weight: float, parameters: Mapping[str, Tensor]) -> None:
        self.forget_if_cleared(parameters)
        self.restore(parameters)
        if self._given and self._used:
            self._earlier += self.current
            self._used = False
            if self.current:
                self._unit = self.current
        self._given = True
        self.current = weight
        if not self._earlier:
            return
        gradients = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        if weight == 0:
            # Whatever the coming passes give, NaN included, must not touch the sum so far.
            self._aside = gradients
            for name in gradients:
                parameters[name].grad = None
        elif weight != self._unit:
            with torch.no_grad():
                for gradient in gradients.values():
                    gradient.mul_(self._unit / weight)
            self._unit = weight
        self.remember(parameters)

    def restore(self, parameters: Mapping[str, Tensor]) -> None:
        """Puts back the gradients that a part of weight zero set aside."""
        for name, gradient in self._aside.items():
            if name in parameters:
                parameters[name].grad = gradient
        self._aside = {}

    def remember(self, parameters: Mapping[str, Tensor]) -> None:
        self._versions = {
            name: _internals.version(p.grad) for name, p in parameters.items() if p.grad is not None
        }

    def forget_if_cleared(
        self, parameters: Mapping[str, Tensor], arriving: Tensor | None = None
    ) -> None:
        """Passes whose gradients went to zero_grad() carry no weight."""
        cleared = False
        for name, version in self._versions.items():
            parameter = parameters.get(name)
            if parameter is None or parameter is arriving:
                continue
            gradient = parameter.grad
            if gradient is not None and (_internals.version(gradient) == version or gradient.any()):
                return
            cleared = True
        if cleared:
            self.was_cleared = True
            self._earlier = 0.0
            self._used = False
            self._versions = {}
