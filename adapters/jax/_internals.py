"""Every private name of JAX that the adapter uses."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from jax._src import array, config, core, dispatch, distributed, effects

Effect = effects.Effect  # public from JAX 0.10
TOKEN_TYPE = core.abstract_token
_FIRST_TOKEN = np.zeros(0, np.bool_)


def declare(effect_type: type[Effect], is_ordered: bool) -> None:
    """Allows the effect under every transformation. JAX threads a token through an ordered one."""
    if is_ordered:
        effects.ordered_effects.add_type(effect_type)
    for effect_types in (
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.remat_allowed_effects,
        effects.partial_eval_kept_effects,
    ):
        effect_types.add_type(effect_type)


def pass_token_directly(effect: Effect) -> None:
    """Before each program JAX copies the last one's token to a new mesh, which is half the time of
    a small call. This effect's programs have one device, where the token mostly is already."""
    usual = getattr(dispatch.RuntimeTokenSet, "get_token_input", None)
    if usual is None:
        return

    def get_token_input(self: Any, asked: Effect, devices: Any) -> Any:
        token = self.current_tokens.get(asked) if asked is effect else None
        if isinstance(token, core.Token) and token._buf.sharding.device_set == set(devices):
            return token
        return usual(self, asked, devices)

    setattr(dispatch.RuntimeTokenSet, "get_token_input", get_token_input)  # noqa: B010


def pending_token(effect: Effect) -> Any:
    """What this thread's last program with the effect completes, or None."""
    return dispatch.runtime_tokens.current_tokens.get(effect)


def token_array(effect: Effect) -> Any:
    """That token as an argument. It is bound to no device, and so binds no program or result.

    An array can stand for one of XLA's tokens, but not the reverse, so those are waited for.
    """
    token = pending_token(effect)
    if not hasattr(token, "is_array"):
        if token is not None:
            token.block_until_ready()
        return _FIRST_TOKEN
    held = token._buf
    if not held.committed:
        return held
    return array.ArrayImpl(held.aval, held.sharding, [held], committed=False, _skip_checks=True)


def set_token_array(effect: Effect, held: Any) -> None:
    token: Any = core.Token(held)
    token.is_array = True
    dispatch.runtime_tokens.set_token_result(effect, token)


def is_ready(token: Any) -> bool:
    return bool(token._buf.is_ready())


def forget_token(effect: Effect, has_failed: bool) -> None:
    """A failed token would fail every later program with the effect, and jax.effects_barrier."""
    tokens = dispatch.runtime_tokens
    tokens.current_tokens.pop(effect, None)
    if not has_failed:
        return
    for device, token in list(tokens.output_runtime_tokens.items()):
        try:
            token.block_until_ready()
        except RuntimeError:
            del tokens.output_runtime_tokens[device]


def current_trace() -> object | None:
    """What is tracing the caller, or None if it runs eagerly."""
    trace = core.trace_ctx.trace
    return None if isinstance(trace, core.EvalTrace) else trace


def is_jit_disabled() -> bool:
    return bool(config.disable_jit.value)


def device_count(lowering: Any) -> int:
    """Of the program that is being lowered."""
    return int(lowering.module_context.axis_context.num_devices)


def outside_any_trace() -> AbstractContextManager[None]:
    """Calls in this block run at once, also while a function is being traced."""
    context: AbstractContextManager[None] = core.eval_context()
    return context


def distributed_job() -> tuple[int, int, Any] | None:
    """The rank, size and key-value client of jax.distributed, if that is initialised."""
    state = distributed.global_state
    return None if state.client is None else (state.process_id, state.num_processes, state.client)
