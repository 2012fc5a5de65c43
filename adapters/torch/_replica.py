"""One rank's copy of one model: what happens to its gradients from the first hook to the mean."""

import itertools
import warnings
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from libddp import Communicator, Error, MismatchError, StateError

from . import _backward, _internals, _sparse
from ._backward import BackwardPass
from ._buckets import BucketOptions, GradientBuckets
from ._device import DeviceScale, Scale
from ._inventory import Spec, buffers_of, first_difference, parameters_of, value_specs
from ._model import WatchedModel
from ._reduced import Reduced
from ._slot import Slot
from ._team import Role, Team
from ._weight import StepWeight
from ._wire import broadcast_tensors, discard_broadcasts, exchange, message_sizes

_SAME_MODEL = "All ranks must build the same model, and change it at the same step."
_ON_DEVICE = -1.0  # stands for a loss scale that the host does not know
_SAME_BUFFERS = "If each rank is to keep its own buffers, pass sync_buffers=False."


@dataclass(frozen=True)
class Step:
    """How a step ended. It is the same on all ranks."""

    number: int
    """Counted from 1, dropped steps included."""
    dropped: bool
    """A rank's backward pass raised, so every `.grad` is None."""
    total_weight: float
    unused: tuple[str, ...]
    """The trainable parameters whose `.grad` is None."""


class DroppedStepWarning(RuntimeWarning):
    """Another rank's backward pass raised, so this step has no gradients."""


class Status(NamedTuple):
    """What a rank tells the others at the end of a step."""

    weight: float = 0.0
    failed: bool = False
    refusal: str = ""
    changed: bool = False
    new_parameters: bool = False
    buffers_digest: int = 0
    loose: dict[str, _sparse.Extent] | None = None
    loss_scale: float = 0.0
    spread: Any = None  # what a SpreadReplica adds


# Nothing is stored on a module, so that its copies are plain. These hold the models weakly.
replicas: "weakref.WeakSet[Replica]" = weakref.WeakSet()
owners: "weakref.WeakKeyDictionary[nn.Module, Replica]" = weakref.WeakKeyDictionary()
_creation_order = itertools.count()


class Replica:
    def __init__(
        self,
        model: nn.Module,
        team: Team,
        *,
        overlap: bool,
        sync_buffers: bool,
        options: BucketOptions,
        check_drift: bool,
    ) -> None:
        self.team = team
        self.model = WatchedModel(model, self._on_gradient)
        self.order = next(_creation_order)
        self.weight = StepWeight()
        self.syncing = True
        self.sync_buffers = sync_buffers
        self.last_step: Step | None = None
        self.step_count = 0
        self.reduced: Reduced | None = None  # from the end of a step to the next backward pass
        self.saw_backward = False  # since the last step of any optimizer
        self.backward: BackwardPass | None = None
        self.layer_names: dict[int, str] = {}
        self._overlap = overlap
        self._check_drift = check_drift
        self._options = options
        self._buckets = GradientBuckets(self.comm, [], options, None)
        self._specs: list[Spec] = []
        self._buffer_shapes: list[tuple[Any, ...]] = []
        self._buffers_digest = 0
        # These hold parameters, so they are filled only while a pass or a step's end is running.
        self._parameters: dict[str, Tensor] | None = None
        self._slots: dict[int, Slot | None] = {}
        self._arrived: list[Slot] = []
        self._launching = False
        self.number = team.add(self)
        try:
            self._start()
        except BaseException:
            Replica.remove(self)
            raise
        replicas.add(self)

    @property
    def comm(self) -> Communicator:
        return self.team.comm

    @property
    def buckets(self) -> GradientBuckets:
        return self._buckets

    @property
    def _unscales(self) -> bool:
        return self.team.unscales.get(self.number, False)

    def _start(self) -> None:
        refusal: Error | None = None
        parameters, buffers, specs = {}, {}, []
        try:
            parameters = self.scan()
            self._check_start(parameters)
            buffers = self._buffers()
            specs = self._specs + value_specs(buffers)
        except Error as error:
            refusal = error
        offers = exchange(self.comm, "libddp.torch.sync_gradients", [str(refusal or ""), specs])
        if refusal is not None:
            raise refusal
        for rank, (text, _) in enumerate(offers):
            if text:
                raise MismatchError(f"Rank {rank} cannot synchronise its model: {text}")
        described = {rank: list(map(Spec.from_json, o[1])) for rank, o in enumerate(offers)}
        if difference := first_difference(described):
            raise MismatchError(f"The ranks' models differ: {difference}. {_SAME_MODEL}")
        with self.team.abort_on_error():
            tensors = [*parameters.values(), *buffers.values()]
            broadcast_tensors(self.comm, "libddp.torch initial state", tensors, 0)
            self._make_buckets(self._specs)
        self.model.has_new_parameters = False

    def _check_start(self, parameters: dict[str, Tensor]) -> None:
        """What a strategy raises here is reported on all ranks."""

    def restart(self, step_count: int) -> None:
        """Collective, once all ranks have the same state on a new communicator."""
        self.leave_backward()
        self.weight = StepWeight()
        self.step_count = step_count
        self.last_step = self.reduced = None
        _clear(self.scan())
        self.model.has_new_parameters = False
        self._make_buckets(self._specs)

    def _make_buckets(self, specs: list[Spec]) -> None:
        self._buckets.close()
        self._buckets = GradientBuckets(self.comm, specs, self._options, self.team.gpu)

    def remove(self) -> None:
        self.restore_scale()
        self.reduced = None
        self.model.unhook()
        self._buckets.close()
        self.team.members.pop(self.number, None)
        replicas.discard(self)
        for module in [module for module, owner in owners.items() if owner is self]:
            del owners[module]

    def restore_scale(self) -> None:
        if self.reduced is not None and self.reduced.early:
            self.reduced.restore_scale(parameters_of(self.model.modules()).values())

    def scan(self) -> dict[str, Tensor]:
        """Catches up with the model as it is now, and returns its parameters."""
        modules = self.model.modules()
        parameters = parameters_of(modules)
        specs = self.model.describe(modules, parameters)
        if specs is not self._specs:
            self._specs = specs
            self.team.gpu = self.model.gpu or self.team.gpu
            self.layer_names = {id(module): prefix[:-1] for prefix, module in modules}
            owners.update((module, self) for _, module in modules)
        return parameters

    def _fits(self, parameters: dict[str, Tensor]) -> bool:
        return self._specs == self._buckets.specs

    def _buffers(self) -> dict[str, Tensor]:
        return buffers_of(self.model.modules()) if self.sync_buffers else {}

    def _watched(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """New parameters are made equal only at the end of their first step."""
        return parameters if self._check_drift and not self.model.has_new_parameters else {}

    # ---- During backward

    def _on_gradient(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        backward = _backward.current(_end_backward, parameter)
        if backward is not self.backward:
            if gradient is not None and parameter.grad is None:
                # An earlier pass has only now proved to have raised, and took this gradient along.
                self.weight.spoiled = True
                gradient = None
            if not self._enter(backward, parameter):
                return
        if gradient is None or id(parameter) not in self._slots:
            return
        if self.weight.current == 0:
            parameter.grad = None
            return
        slot = self._slots[id(parameter)]
        if slot is None:
            return
        if slot.ready:
            slot.expected = slot.arrivals + 1
            raise StateError(
                f"A gradient for '{slot.spec.name}' arrived after its bucket was sent: this "
                "backward pass runs it in more reentrant checkpoint segments than any before. "
                "Use checkpoint(..., use_reentrant=False), or sync_gradients(model, overlap=False)."
            )
        if not slot.arrivals:
            self._arrived.append(slot)
        slot.arrivals += 1
        if not gradient.is_sparse:
            is_final = self._launching and slot.arrivals == slot.expected
            self._buckets.take(slot, parameter, gradient, is_final)

    def _enter(self, backward: BackwardPass, arriving: Tensor) -> bool:
        """Runs for the first gradient of a pass. False if its parameter has left the model."""
        self.backward = backward  # before the scan, so that a refusal drops the step
        parameters = self.scan()
        slots = self._buckets.slots if self._fits(parameters) else {}
        self._slots = {id(parameter): slots.get(name) for name, parameter in parameters.items()}
        if id(arriving) not in self._slots:
            self.backward = None
            return False
        self._parameters = parameters
        self.saw_backward = True
        self.weight.forget_if_cleared(parameters, arriving)
        self.weight.use()
        scale = backward.loss_scale or 1.0
        self.weight.loss_scale = scale if arriving.is_cuda else float(scale)
        self.reduced = None
        self._launching = bool(slots) and self._may_launch()
        if self._launching:
            weight, watched = self.weight, self._watched(parameters)
            self._buckets.begin(
                weight.total, weight.multiplier, watched, weight.loss_scale, self._unscales
            )
        return True

    def _may_launch(self) -> bool:
        return self.syncing and self._overlap and self.weight.current > 0

    def leave_backward(self) -> None:
        for slot in self._arrived:
            slot.expected = max(slot.expected, slot.arrivals)
            slot.arrivals = 0
        self._buckets.leave_backward(accumulates=not self.syncing)
        if not self.syncing and self._parameters is not None:
            self.weight.remember(self._parameters)
        self.backward = None
        self._parameters = None
        self._slots = {}
        self._arrived = []

    # ---- At the end of a step, on every rank

    def end_step(self, roles: Sequence[Role]) -> Error | Warning | None:
        try:
            with torch.no_grad():
                return self._end_step(roles)
        finally:
            self.weight = StepWeight()

    def _end_step(self, roles: Sequence[Role]) -> Error | Warning | None:
        role = roles[self.comm.rank]
        self.reduced = None
        buffers = self._buffers()
        try:
            parameters = self._parameters or self.scan()
            status, loose = self._status(role, parameters, buffers)
        except Error as error:
            parameters = parameters_of(self.model.modules())
            status, loose = Status(refusal=str(error)), {}
        statuses = [
            Status(*fields) for fields in exchange(self.comm, "libddp.torch status", status)
        ]
        present = [rank for rank, other in enumerate(roles) if other is not Role.JOINED]
        failed = [rank for rank, other in enumerate(statuses) if other.failed]
        # Buffers come from a rank whose batch counted: another's may have seen a NaN.
        source = min(present, key=lambda rank: (rank in failed, statuses[rank].weight == 0))

        disagreement = self._check_models(statuses, present, buffers)
        if disagreement is not None or failed:
            self._buckets.cancel()
        if disagreement is not None:
            self._drop(parameters)
            return disagreement

        shared = list(buffers.values())
        if any(statuses[rank].new_parameters for rank in present):
            shared += parameters.values()
        self._share(shared, source, role, anyone_joined=len(present) < len(roles))
        self.model.has_new_parameters = False

        if failed:
            step = self._drop(parameters)
            if role is Role.RAISED:
                return None
            return DroppedStepWarning(
                f"Step {step.number} was dropped on all ranks, because backward raised on rank "
                f"{', '.join(map(str, failed))}. Every gradient is None."
            )
        if statuses[source].changed:
            self._replace_buckets(source)
        self._reduce(role, parameters, loose, statuses)
        return None

    def _status(
        self, role: Role, parameters: dict[str, Tensor], buffers: dict[str, Tensor]
    ) -> tuple[Status, dict[str, Tensor]]:
        """Also returns the gradients that lie in no bucket."""
        if self._parameters is None:
            self.weight.forget_if_cleared(parameters)
        if role is Role.ACTIVE:
            self.weight.use()
        self.weight.restore(parameters)
        weight = self.weight.total if role in (Role.ACTIVE, Role.JOINED) else 0.0
        loose = self._loose_gradients(parameters) if weight else {}

        shapes = [(name, b.shape, b.dtype, b.is_cpu) for name, b in buffers.items()]
        if shapes != self._buffer_shapes:
            self._buffers_digest = zlib.crc32(repr(value_specs(buffers)).encode())
            self._buffer_shapes = shapes
        scale = self.weight.loss_scale
        return Status(
            weight=weight,
            failed=role is Role.RAISED or (self.weight.spoiled and role is not Role.SITTING_OUT),
            changed=not self._fits(parameters),
            new_parameters=self.model.has_new_parameters,
            buffers_digest=self._buffers_digest if buffers else 0,
            loose={name: _sparse.extent(gradient) for name, gradient in loose.items()},
            loss_scale=_ON_DEVICE if isinstance(scale, DeviceScale) else scale,
        ), loose

    def _loose_gradients(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        loose = {}
        for spec, parameter in zip(self._specs, parameters.values(), strict=True):
            gradient = parameter.grad
            if spec.grad_dtype and gradient is not None:
                if gradient.is_sparse:
                    loose[spec.name] = gradient.coalesce()
                elif spec.sparse or not gradient.numel():
                    loose[spec.name] = gradient
        return loose

    def _check_models(
        self, statuses: Sequence[Status], present: Sequence[int], buffers: dict[str, Tensor]
    ) -> Error | None:
        for rank, status in enumerate(statuses):
            if status.refusal:
                return MismatchError(f"Rank {rank} cannot synchronise its model: {status.refusal}")

        def compare(specs: list[Spec]) -> str | None:
            offers = exchange(self.comm, "libddp.torch model", specs)
            return first_difference({r: list(map(Spec.from_json, offers[r])) for r in present})

        if any(statuses[rank].changed for rank in present) and (found := compare(self._specs)):
            return MismatchError(f"The ranks' models differ: {found}. {_SAME_MODEL}")
        if len({statuses[rank].buffers_digest for rank in present}) > 1:
            found = compare(value_specs(buffers))
            return MismatchError(f"The ranks' buffers differ: {found}. {_SAME_BUFFERS}")
        return None

    def _share(self, tensors: list[Tensor], source: int, role: Role, anyone_joined: bool) -> None:
        label = "libddp.torch buffers"
        if anyone_joined:
            # A joined rank's model may be out of date. It gets all state when the join ends.
            sizes = exchange(self.comm, label, message_sizes(tensors))[source]
            if role is Role.JOINED:
                discard_broadcasts(self.comm, label, sizes, source, self.team.gpu)
                return
        broadcast_tensors(self.comm, label, tensors, source)

    def _replace_buckets(self, source: int) -> None:
        offers = exchange(self.comm, "libddp.torch model", self._specs)
        self._make_buckets(list(map(Spec.from_json, offers[source])))

    def _reduce(
        self,
        role: Role,
        parameters: dict[str, Tensor],
        loose: dict[str, Tensor],
        statuses: Sequence[Status],
    ) -> None:
        buckets = self._buckets
        weight = statuses[self.comm.rank].weight
        multiplier = self.weight.multiplier if weight else 0.0
        total_weight = sum(status.weight for status in statuses)
        if buckets.specs != self._specs:
            # A joined rank adds what it has accumulated for the tensors that still fit.
            fitting = set(map(_form, buckets.specs)) & set(map(_form, self._specs))
            own = {name: parameters[name] for name, *_ in fitting}
        else:
            own = parameters

        scale = self._loss_scale(statuses)
        unscaled_by = scale if self._unscales else 1.0
        # A joined rank's parameters are out of date.
        buckets.begin(
            weight,
            multiplier,
            {} if role is Role.JOINED else self._watched(own),
            scale,
            self._unscales,
        )
        if weight:
            # The library learns its order of launch from the order of these calls. A gradient
            # from before this pass counts too, since one process would have kept it.
            for slot in itertools.chain(self._arrived, reversed(buckets.slots.values())):
                name = slot.spec.name
                if slot.ready or name in loose:
                    continue
                if name in own and (gradient := own[name].grad) is not None:
                    buckets.take(slot, own[name], gradient, True)
        result = buckets.finish()
        unfilled = set(result.unused) if result else set()
        self.team.should_stop |= result.should_stop if result else self.comm.should_stop()

        is_loose = {name for status in statuses for name in status.loose or ()}
        means = {}
        for spec in buckets.specs if is_loose else ():
            if spec.grad_dtype and spec.name in is_loose:
                extents = [(status.loose or {}).get(spec.name) for status in statuses]
                share = multiplier / total_weight
                if spec.grad_dtype != "float16":
                    share /= float(unscaled_by)
                means[spec.name] = _sparse.weighted_mean(
                    self.comm, spec, loose.get(spec.name), share, extents, buckets.device
                )
        unused = self._show(role, parameters, unfilled, means, unscaled_by)
        if role is Role.JOINED:
            _clear(parameters)
        self.last_step = Step(self._next_step_number(), False, total_weight, tuple(unused))

    def _show(
        self,
        role: Role,
        parameters: dict[str, Tensor],
        unfilled: set[int],
        means: dict[str, Tensor],
        unscaled_by: Scale,
    ) -> list[str]:
        """Puts the step's result in `.grad`, and returns the names of the unused parameters."""
        buckets, unused = self._buckets, []
        for spec in buckets.specs:
            if not spec.grad_dtype:
                continue
            place, mean = buckets.slots.get(spec.name), means.get(spec.name)
            if place is not None and place.index in unfilled:
                place = None
            if place is None and mean is None:
                unused.append(spec.name)
            if role is Role.JOINED:
                continue
            if place is None:
                parameters[spec.name].grad = mean
            else:
                place.show(parameters[spec.name])
                if mean is not None:
                    place.tensor().add_(mean)
        if role is not Role.JOINED and Reduced.is_wanted:
            self.reduced = Reduced(buckets, parameters, set(means), unscaled_by)
        return unused

    def _loss_scale(self, statuses: Sequence[Status]) -> Scale:
        """A rank that ran no pass takes the others' scale. Any other difference is an error."""
        own = self.weight.loss_scale
        counts = statuses[self.comm.rank].weight > 0
        usual = next((s.loss_scale for s in statuses if s.weight and s.loss_scale), 1.0)
        if usual == _ON_DEVICE:
            if all(status.loss_scale == _ON_DEVICE for status in statuses):
                return own
            offers = exchange(self.comm, "libddp.torch loss scale", float(own) if counts else 0.0)
            usual = next(filter(None, offers))
        return own if counts and own else usual

    def _drop(self, parameters: dict[str, Tensor]) -> Step:
        _clear(parameters)
        trainable = tuple(name for name, p in parameters.items() if p.requires_grad)
        self.last_step = Step(self._next_step_number(), True, 0.0, trainable)
        return self.last_step

    def _next_step_number(self) -> int:
        self.step_count += 1
        return self.step_count


def _form(spec: Spec) -> tuple[Any, ...]:
    return *spec[:4], spec.is_cuda


def _clear(parameters: dict[str, Tensor]) -> None:
    for parameter in parameters.values():
        parameter.grad = None


def report(reports: Sequence[Error | Warning]) -> None:
    """Raises the first error. Models that are dropped together give one warning."""
    for found in reports:
        if isinstance(found, Error):
            raise found
    if reports:
        warnings.warn(str(reports[0]), DroppedStepWarning, stacklevel=1)


def end_steps(involved: Sequence[Replica], *, raised: bool) -> None:
    """Ends the step of these models, in an order that does not depend on the backward pass."""
    by_team: dict[Team, list[int]] = {}
    for replica in sorted(involved, key=lambda replica: replica.order):
        replica.team.backward_raised = raised and replica.syncing
        if replica.syncing:
            by_team.setdefault(replica.team, []).append(replica.number)
        elif raised:
            replica.weight.spoiled = True
    reports: list[Error | Warning] = []
    for team, numbers in by_team.items():
        reports += team.end_step(Role.RAISED if raised else Role.ACTIVE, numbers) or ()
    report(reports)


@_internals.never_compiled
def begin_scaled_backward(scale: Scale, gradient: Tensor) -> None:
    """The hook of a scaled loss. What this pass adds to must be scaled too."""
    backward = _backward.current(_end_backward, gradient)
    # With two scales in one pass, neither can be taken off in the reduction.
    backward.loss_scale = scale if backward.loss_scale in (None, scale) else 1.0
    for replica in replicas:
        replica.restore_scale()


def _end_backward(backward: BackwardPass, raised: bool) -> None:
    involved = [replica for replica in replicas if replica.backward is backward]
    try:
        end_steps(involved, raised=raised)
    finally:
        for replica in involved:
            replica.leave_backward()
