"""The weighted mean of gradients that lie in no bucket: those of sparse embeddings."""

from collections.abc import Sequence

import torch
from torch import Tensor

from libddp import Communicator

from ._device import stream_of
from ._inventory import Spec, dtype_named
from ._wire import capsule_of, gather_tensor

_LABEL = "libddp.torch sparse gradient"

# What a rank has for one parameter: sparse dimensions and entries. No dimensions means dense.
Extent = tuple[int, int]


def extent(gradient: Tensor) -> Extent:
    return (gradient.sparse_dim(), len(gradient.values())) if gradient.is_sparse else (0, 0)


def weighted_mean(
    comm: Communicator,
    spec: Spec,
    gradient: Tensor | None,
    share: float,
    extents: Sequence[Extent | None],
    device: torch.device,
) -> Tensor:
    """Sums `share * gradient` over the ranks. The sum is sparse if every rank's part is.

    A sparse `gradient` must be coalesced. `extents` has None for the ranks that pass none.
    """
    dtype = dtype_named(spec.grad_dtype)
    wide = torch.promote_types(dtype, torch.float32)
    sparse_dims = {found[0] for found in extents if found is not None}
    dims = sparse_dims.pop()
    if sparse_dims or dims == 0:
        total = torch.zeros(spec.shape, dtype=wide, device=device)
        if gradient is not None:
            total.add_(gradient.to(wide), alpha=share)
        real = torch.view_as_real(total) if wide.is_complex else total
        comm.allreduce(capsule_of(real), label=_LABEL, stream=stream_of(device))
        return total.to(dtype)

    counts = [0 if found is None else found[1] for found in extents]
    indices = torch.zeros((max(counts), dims), dtype=torch.int64, device=device)
    values = torch.zeros((max(counts), *spec.shape[dims:]), dtype=wide, device=device)
    if gradient is not None:
        indices[: counts[comm.rank]] = gradient.indices().T
        values[: counts[comm.rank]] = gradient.values().to(wide) * share

    def concatenated(padded: Tensor) -> Tensor:
        parts = gather_tensor(comm, _LABEL, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    total = torch.sparse_coo_tensor(
        concatenated(indices).T, concatenated(values), spec.shape, check_invariants=True
    )
    return total.coalesce().to(dtype)
