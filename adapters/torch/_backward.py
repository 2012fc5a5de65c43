"""Notices when the outermost backward pass ends, or raises."""

import threading
from collections.abc import Callable

from torch import Tensor

from libddp import Error

from . import _internals
from ._device import Scale


class BackwardPass:
    """One call of backward(), with all the passes that reentrant checkpoints nest in it."""

    def __init__(self, on_end: Callable[["BackwardPass", bool], None]) -> None:
        self.running = True
        self.first_id = self.latest_id = _internals.backward_id()
        self.loss_scale: Scale | None = None  # if a GradScaler has scaled it
        self.device_thread: int | None = None  # autograd's, if the hooks run there
        self._on_end = on_end

    def end(self, *, raised: bool) -> None:
        if self.running:
            self.running = False
            self._on_end(self, raised)


class _Sentinel:
    """Owned by autograd alone, which calls it after a pass, or drops it if the pass raises."""

    def __init__(self, backward: BackwardPass) -> None:
        self._backward = backward

    @_internals.never_compiled
    def __call__(self) -> None:
        node = _internals.running_node()
        if node is None:
            self._backward.end(raised=False)
            return

        def move_to_outer_pass(*_: object) -> None:
            hook.remove()
            _internals.queue_callback(self)

        hook = node.register_hook(move_to_outer_pass)

    @_internals.never_compiled
    def __del__(self) -> None:
        if self._backward.device_thread == threading.get_ident():
            return  # the caller has its exception and runs on, so it ends the step in settle()
        try:
            self._backward.end(raised=True)
        except Error:
            # A finalizer cannot raise. The communicator keeps the error for the next call.
            return


class _Thread(threading.local):
    # Hooks of CPU parameters run on the thread that called backward().
    backward: BackwardPass | None = None


class _Device:
    # Those of a GPU's parameters run on autograd's thread for it.
    backward: BackwardPass | None = None


_thread = _Thread()
_device = _Device()


def current(on_end: Callable[[BackwardPass, bool], None], hooked: Tensor) -> BackwardPass:
    """The pass in which the calling hook runs. `on_end(backward, raised)` runs once for each."""
    is_on_device = hooked.is_cuda and _internals.has_device_threads()
    place = _device if is_on_device else _thread
    backward = place.backward
    if backward is not None and backward.running:
        running_id = _internals.backward_id()
        if running_id == backward.latest_id:
            return backward
        # Autograd's thread does not have the outermost call on its stack.
        if running_id <= backward.first_id or _internals.backward_depth() + is_on_device != 1:
            backward.latest_id = running_id
            return backward
        backward.end(raised=True)
    place.backward = backward = BackwardPass(on_end)
    if is_on_device:
        backward.device_thread = threading.get_ident()
    _internals.queue_callback(_Sentinel(backward))
    return backward


def settle() -> None:
    """Outside of backward: ends a pass that has raised, if its sentinel could not."""
    if _thread.backward is not None:
        _thread.backward.end(raised=True)
    backward = _device.backward
    if backward is not None and backward.running and not _internals.any_thread_is_in_backward():
        backward.end(raised=True)
