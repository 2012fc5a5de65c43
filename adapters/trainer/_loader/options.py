"""Checks a loader's options, and puts it together."""

import sys
from collections.abc import Iterable, Sequence, Sized
from typing import Any, Literal

from libddp import ArgumentError, Communicator
from libddp._sampler import whole_number

from .._randomness import default_seed
from .dealing import Dealer, DrawnDealer, IndexDealer, ShardDealer, StreamDealer
from .drawing import UserSampler
from .loader import Loader
from .reading import Collate, IndexReader, ShardReader, StreamReader


def get_loader(
    dataset: Any,
    batch_size: int = 1,
    shuffle: bool = False,
    *,
    sampler: Iterable[int] | None = None,
    batch_sampler: Iterable[Sequence[int]] | None = None,
    drop_last: bool = False,
    seed: int | None = None,
    num_workers: int = 0,
    collate_fn: Collate | None = None,
    presharded: bool = False,
    framework: Literal["torch", "numpy"] | None = None,
    comm: Communicator | None = None,
    replica: tuple[int, int] | None = None,
    **options: Any,
) -> Loader:
    """A loader that gives each sample of the whole dataset to exactly one rank in each epoch.

    N ranks with batch b see the batches of one process with batch N * b.

    Args:
        dataset: Anything with `__getitem__` and `__len__`, or an iterable of samples.
        batch_size: Of each rank.
        sampler: Indices into the whole dataset. Rank 0 draws them, and they are dealt out.
        batch_sampler: The same for lists of indices, each of which is one rank's batch.
        drop_last: Whether a last step that is not full on every rank is left out.
        seed: The default is that of `init` or `seed_everything`, or else 0.
        presharded: The iterable dataset gives each rank and worker its own samples.
        framework: What batches are made of. The default is "torch" if that is imported.
        comm: The default is `libddp.world()`.
        replica: The index and the count for `Loader.set_replica`.
        options: Those of torch's DataLoader, such as `pin_memory` and `persistent_workers`.
    """
    batch_size = whole_number(batch_size, "batch_size", least=1)
    num_workers = whole_number(num_workers, "num_workers", bits=16)
    seed = default_seed() if seed is None else whole_number(seed, "seed")
    chosen = {
        "shuffle": bool(shuffle),
        "sampler": sampler is not None,
        "batch_sampler": batch_sampler is not None,
    }
    orders = [name for name in chosen if chosen[name]]
    if len(orders) > 1:
        raise ArgumentError(f"{orders[0]} and {orders[1]} both choose the order. Pass only one.")
    if batch_sampler is not None and batch_size != 1:
        raise ArgumentError("A batch_sampler chooses the batches' sizes. Leave batch_size out.")
    framework = framework or ("torch" if "torch" in sys.modules else "numpy")
    source_type, default_collate = _framework(framework)
    collate = default_collate if collate_fn is None else collate_fn

    dealer: Dealer
    if _is_stream(dataset, needs_length=sampler is None and batch_sampler is None):
        _check_stream(dataset, orders, num_workers, presharded and framework == "numpy")
        reader_type = ShardReader if presharded else StreamReader
        source = source_type(
            reader_type(dataset, collate, batch_size, drop_last), num_workers, options
        )
        if presharded:
            dealer = ShardDealer(dataset, source, batch_size, drop_last, max(num_workers, 1))
        else:
            dealer = StreamDealer(dataset, source, batch_size, drop_last)
    elif presharded:
        raise ArgumentError(
            "presharded is for iterable datasets. Pass the whole dataset without it."
        )
    else:
        source = source_type(IndexReader(dataset, collate), num_workers, options)
        users = sampler if batch_sampler is None else batch_sampler
        if users is None:
            dealer = IndexDealer(dataset, source, batch_size, drop_last, bool(shuffle))
        else:
            drawn = UserSampler(users, gives_batches=batch_sampler is not None)
            dealer = DrawnDealer(dataset, source, batch_size, drop_last, sampler=drawn)
    loader = Loader(dealer, seed, comm)
    if replica is not None:
        loader.set_replica(*replica)
    return loader


def _framework(name: str) -> tuple[Any, Collate]:
    if name == "torch":
        from torch.utils.data import default_collate

        from .torch_source import TorchSource

        return TorchSource, default_collate
    if name == "numpy":
        from .numpy_source import NumpySource, collate

        return NumpySource, collate
    raise ArgumentError(f"The framework is {name!r}. Pass 'torch', or 'numpy' for JAX.")


def _is_stream(dataset: Any, needs_length: bool) -> bool:
    if torch_data := sys.modules.get("torch.utils.data"):
        if isinstance(dataset, torch_data.DataLoader):
            raise ArgumentError("get_loader takes a dataset, not a DataLoader. Pass its .dataset.")
        if isinstance(dataset, torch_data.IterableDataset):
            return True
    if hasattr(dataset, "__getitem__") and (isinstance(dataset, Sized) or not needs_length):
        return False
    if isinstance(dataset, Iterable):
        return True
    raise ArgumentError(
        f"The dataset is a {type(dataset).__name__}. It needs __getitem__ and __len__, or __iter__."
    )


def _check_stream(dataset: Any, orders: list[str], workers: int, is_numpy_shard: bool) -> None:
    if orders:
        raise ArgumentError(
            f"An iterable dataset has no indices, so it takes no {orders[0]}. Shuffle in its "
            "__iter__: the global random generators are seeded for each epoch there."
        )
    if workers > 0 and hasattr(dataset, "__next__"):
        raise ArgumentError(
            f"Workers cannot share a {type(dataset).__name__}. Pass an object whose __iter__ "
            "starts afresh, or num_workers=0."
        )
    if workers > 1 and is_numpy_shard:
        raise ArgumentError(
            "Without torch a presharded dataset cannot tell its workers apart, so each would give "
            "the same samples. Pass num_workers=1."
        )
