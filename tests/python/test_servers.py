"""libddp.Server, and the parts of Buckets that only sets with servers have."""

import numpy as np
import pytest

import libddp


def count_updates(address):
    comm = libddp.Communicator(token="the job's")
    options = {"strategy": "parameter_server", "staleness": 2, "servers": address}
    with pytest.raises(libddp.SettingError, match="no server"):
        libddp.Buckets(comm, strategy="byteps", shared_servers=0).commit()
    with libddp.Buckets(comm, **options) as buckets:
        buckets.declare("weight", 1000, "float32")
        buckets.commit()
        for _ in range(3 + 4 * comm.rank):
            buckets.begin()
            np.from_dlpack(buckets.gradient(0)).fill(-1)
            buckets.ready(0)
            buckets.finish()
            buckets.update(libddp.Optimizer("sgd", 1.0))
        if comm.rank == 0:
            comm.abort("it has had enough")
            return None
        buckets.settle()
        return set(np.from_dlpack(buckets.parameter(0)).tolist()), buckets.lost_workers


def test_the_survivors_settle_on_all_updates_of_a_server_in_another_process(run_ranks):
    with libddp.Server("127.0.0.1:0", token="the job's") as server:
        results = run_ranks(3, count_updates, server.address)
        load = server.load()
    assert results == [None, ({21}, (0,)), ({21}, (0,))]
    assert load.served_sets == 1
    assert load.bytes_received > 21 * 4000
    with pytest.raises(libddp.StateError, match="closed"):
        server.load()


def test_an_address_is_free_again_once_its_server_is_closed():
    with libddp.Server() as first, pytest.raises(libddp.SystemCallError, match="another"):
        libddp.Server(first.address)
    libddp.Server(first.address).close()
    with pytest.raises(libddp.ArgumentError, match="host:port"):
        libddp.Server("no port")
