"""Follows a model as it changes, without holding it or storing anything that a copy would carry."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from libddp import StateError, UnsupportedError

from . import _internals
from ._buckets import require_reducible
from ._inventory import NamedModules, Spec, gpu_of, grad_dtype, parameter_specs, parameters_of, walk


class GradientHook:
    """Lives on the parameters, and so keeps its receiver alive for as long as they are."""

    def __init__(self, model: "WatchedModel", receive: Callable[[Tensor], None]) -> None:
        self.model = model
        self._receive = receive

    @_internals.never_compiled
    def __call__(self, parameter: Tensor) -> None:
        if self.model.watching:
            self._receive(parameter)


class WatchedModel:
    def __init__(self, model: nn.Module, receive: Callable[[Tensor], None]) -> None:
        self.has_new_parameters = False
        self.watching = True
        self.gpu: torch.device | None = None
        # Weak, or a deleted model's buckets would wait for the cycle collector.
        self._receive = weakref.WeakMethod(receive)
        self._root = weakref.ref(model)
        self._known: list[tuple[str, weakref.ref[nn.Module]]] = []
        self._fingerprint: list[tuple[Any, ...]] | None = None
        self._specs: list[Spec] = []

    def modules(self) -> NamedModules:
        root = self._root()
        if root is not None:
            return walk([("", root)])
        # The root may have been a container made just for the call, whose parts still train.
        return walk((prefix, m) for prefix, ref in self._known if (m := ref()) is not None)

    def describe(self, modules: NamedModules, parameters: dict[str, Tensor]) -> list[Spec]:
        """Checks the model and hooks what is new. Quick while nothing has changed."""
        try:
            fingerprint: list[tuple[Any, ...]] | None = [
                (name, p.shape, p.stride(), p.dtype, p.device, p.requires_grad and grad_dtype(p))
                for name, p in parameters.items()
            ]
        except (RuntimeError, ValueError):  # a lazy or sparse parameter, which is refused below
            fingerprint = None
        same_modules = len(modules) == len(self._known) and all(
            module is ref() for (_, module), (_, ref) in zip(modules, self._known, strict=True)
        )
        if fingerprint is None or fingerprint != self._fingerprint or not same_modules:
            self._refuse_foreign_parts(modules, parameters)
            specs = parameter_specs(modules, parameters)
            require_reducible(specs)
            self.gpu = gpu_of(parameters)
            self._specs, self._fingerprint = specs, fingerprint
            self._known = [(prefix, weakref.ref(module)) for prefix, module in modules]
        for parameter in parameters.values():
            self.hook(parameter)
        return self._specs

    def is_hooked(self, parameter: Tensor) -> bool:
        for hook in _internals.gradient_hooks(parameter).values():
            if isinstance(hook, GradientHook) and hook.model is self:
                return True
        return False

    def hook(self, parameter: Tensor) -> None:
        if self.is_hooked(parameter) or nn.parameter.is_lazy(parameter):
            return
        if parameter.is_inference() or not (
            parameter.is_floating_point() or parameter.is_complex()
        ):
            return
        receive = self._receive()
        assert receive is not None
        hook = GradientHook(self, receive)
        # A frozen tensor refuses a hook but keeps one, which then fires once it is unfrozen.
        trainable = parameter.requires_grad
        parameter.requires_grad_(True)
        parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
        parameter.requires_grad_(trainable)
        self.has_new_parameters = True

    def unhook(self) -> None:
        self.watching = False  # for parameters that have left the model
        for parameter in parameters_of(self.modules()).values():
            hooks = _internals.gradient_hooks(parameter)
            for key, hook in list(hooks.items()):
                if isinstance(hook, GradientHook) and hook.model is self:
                    del hooks[key]

    def _refuse_foreign_parts(self, modules: NamedModules, parameters: dict[str, Tensor]) -> None:
        for prefix, module in modules:
            if isinstance(module, nn.SyncBatchNorm):
                raise UnsupportedError(
                    f"'{prefix[:-1]}' is a torch.nn.SyncBatchNorm, which libddp cannot serve. "
                    "Call libddp.torch.SyncBatchNorm.convert_sync_batchnorm(model) first."
                )
        for name, parameter in parameters.items():
            if parameter.requires_grad and any(
                isinstance(hook, GradientHook) and hook.model is not self and hook.model.watching
                for hook in _internals.gradient_hooks(parameter).values()
            ):
                raise StateError(
                    f"'{name}' is already synchronised. Call remove() on its handle first, or give "
                    "models that share it to one call: sync_gradients(nn.ModuleList([a, b]))."
                )
