"""Optimizers and schedulers by name: torch.optim's, or Optax's as "optax.NAME"."""

import importlib
import inspect
import typing
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import pydantic
import pydantic_core

from libddp.trainer._config.errors import problem, suggest
from libddp.trainer._config.section import ConfigSection, refuse_bool_as_number

_OPTAX = "optax."
_Factories = dict[str, Callable[..., Any]]


def _subclasses(module: Any, base: type) -> _Factories:
    return {
        name: kind
        for name, kind in vars(module).items()
        if isinstance(kind, type) and issubclass(kind, base) and kind is not base and name[0] != "_"
    }


def _optax_functions(keep: Callable[[str, Any], bool]) -> _Factories:
    members = inspect.getmembers(importlib.import_module("optax"), inspect.isfunction)
    return {_OPTAX + name: function for name, function in members if keep(name, function)}


def _converted(factory: Callable[..., Any], name: str, value: Any) -> Any:
    """The value as the annotated type: the text "no" would otherwise switch an option on."""
    try:
        hints = typing.get_type_hints(factory.__init__ if inspect.isclass(factory) else factory)
        config = pydantic.ConfigDict(arbitrary_types_allowed=True)
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(hints[name], config=config)
    except (KeyError, NameError, TypeError, pydantic.PydanticUserError):
        return value  # no usable annotation; the trial build is left to judge
    result = adapter.validate_python(value)
    refuse_bool_as_number(value, result)
    return list(result) if isinstance(result, Iterator) else result


class _Named(ConfigSection):
    name: str = pydantic.Field(description="a class of PyTorch, or optax.FUNCTION")
    params: dict[str, Any] = pydantic.Field(default={}, description="its keyword arguments")

    @property
    def is_optax(self) -> bool:
        return self.name.startswith(_OPTAX)

    @classmethod
    def _factories(cls, optax: bool) -> _Factories:
        raise NotImplementedError

    @classmethod
    def _factory(cls, name: str) -> Callable[..., Any]:
        return cls._factories(name.startswith(_OPTAX))[name]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_name_alone(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @pydantic.field_validator("name")
    @classmethod
    def _look_up(cls, name: str) -> str:
        try:
            known = cls._factories(name.lower().startswith(_OPTAX))
        except ImportError as error:
            raise ValueError(
                f"It needs {error.name}, which is not installed. PyTorch's classes go by their "
                "plain names, and Optax's functions by names such as 'optax.adam'"
            ) from None
        for spelling in known:
            if spelling.lower() == name.lower():
                return spelling
        others = suggest(name, known) or f" The choices are {', '.join(sorted(known))}."
        raise ValueError("There is none of that name." + others)

    @pydantic.field_validator("params", mode="before")
    @classmethod
    def _empty_heading(cls, params: Any) -> Any:
        return {} if params is None else params

    @pydantic.model_validator(mode="after")
    def _check_params(self) -> typing.Self:
        factory = self._factory(self.name)
        accepted = dict(inspect.signature(factory).parameters)
        if not self.is_optax:
            del accepted[next(iter(accepted))]  # the parameters, or the optimizer
        for name, value in self.params.items():
            key = f"params.{name}"
            if name not in accepted:
                twin = {"lr": "learning_rate", "learning_rate": "lr"}.get(name)
                others = f" Did you mean {twin!r}?" if twin in accepted else suggest(name, accepted)
                others = others or f" It takes {', '.join(accepted)}."
                raise problem(key, value, f"{self.name} has no such parameter.{others}")
            try:
                self.params[name] = _converted(factory, name, value)
                pydantic_core.to_json(self.params[name])
            except pydantic.ValidationError as error:
                raise problem(key, value, error.errors()[0]["msg"]) from None
            except pydantic_core.PydanticSerializationError:
                message = "It cannot be saved with the run. Build this object in your program."
                raise problem(key, value, message) from None
            except ValueError as error:
                raise problem(key, value, str(error)) from None
        return self


class OptimizerConfig(_Named):
    @classmethod
    def _factories(cls, optax: bool) -> _Factories:
        if optax:
            return _optax_functions(
                lambda _, function: "learning_rate" in inspect.signature(function).parameters
            )
        optim = importlib.import_module("torch.optim")
        return _subclasses(optim, optim.Optimizer)

    def build(self, parameters: Iterable[Any] | None = None, **more: Any) -> Any:
        """PyTorch's optimizer of `parameters`, or Optax's, which needs none.

        `more` adds to the params, as in `learning_rate=config.scheduler.build()`.
        """
        first = () if self.is_optax else (parameters,)
        return self._factory(self.name)(*first, **{**self.params, **more})


class SchedulerConfig(_Named):
    interval: Literal["epoch", "step"] = pydantic.Field(
        default="epoch", description="how often PyTorch's scheduler steps"
    )

    @classmethod
    def _factories(cls, optax: bool) -> _Factories:
        if optax:
            return _optax_functions(lambda _, function: ".schedules." in function.__module__)
        module = importlib.import_module("torch.optim.lr_scheduler")
        return _subclasses(module, module.LRScheduler)

    def build(self, optimizer: Any = None) -> Any:
        """PyTorch's scheduler of `optimizer`, or Optax's schedule, which needs none."""
        first = () if self.is_optax else (optimizer,)
        return self._factory(self.name)(*first, **self.params)


def try_building(optimizer: OptimizerConfig | None, scheduler: SchedulerConfig | None) -> None:
    """Builds both for a toy, since only the framework knows which values it accepts."""
    if optimizer and scheduler and optimizer.is_optax != scheduler.is_optax:
        message = f"It cannot drive {optimizer.name}. Take both from PyTorch or both from Optax."
        raise problem("scheduler.name", scheduler.name, message)
    either = optimizer or scheduler
    if either is None:
        return
    if either.is_optax:
        rate = {"learning_rate": _attempt("scheduler", scheduler)} if scheduler else {}
        if optimizer:
            _attempt("optimizer", optimizer, **rate)
        return
    torch = importlib.import_module("torch")
    toy = [torch.zeros(2, 2, requires_grad=True)]
    built = _attempt("optimizer", optimizer, toy) if optimizer else torch.optim.SGD(toy)
    if scheduler:
        _attempt("scheduler", scheduler, built)


def _attempt(key: str, named: OptimizerConfig | SchedulerConfig, *first: Any, **more: Any) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return named.build(*first, **more)
    except Exception as error:
        raise problem(f"{key}.params", named.params, f"{named.name} says: {error}") from None
