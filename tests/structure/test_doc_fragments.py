"""Examples that are not whole programs run, or for a GPU compile, inside a frame."""

import os
from pathlib import Path

import pytest
from doc_blocks import block_with, blocks_in
from shared_support import free_port
from source_tree import HEADER, output_of

import libddp


def built(tmp_path, source):
    program, library = tmp_path / "example", Path(libddp.library_path())
    flags = ["-Wall", "-Werror", "-I", HEADER.parent, f"-Wl,-rpath,{library.parent}", "-o", program]
    headers = ("ddp_abi.h", "signal.h", "stdio.h", "stdlib.h")
    source = "".join(f"#include <{name}>\n" for name in headers) + source
    output_of("cc", *flags, "-xc", "-", "-xnone", library, source=source)
    return program


def test_the_readmes_c_sums(ddp_command, tmp_path):
    [block] = blocks_in("README.md", "c")
    program = built(tmp_path, f'int main(void) {{ {block} printf("%g\\n", loss); }}')
    assert output_of(ddp_command, "run", "-n", "3", program).split() == ["1.5"] * 3


def test_the_recovery_pages_c_outlives_a_rank_and_stops_on_a_signal(ddp_command, tmp_path):
    loop, handler = blocks_in("docs/recovery.md", "c")
    source = f"""
        static ddp_comm *comm;
        static ddp_status broadcast_state(ddp_comm *over, int32_t root) {{
            return ddp_broadcast(over, NULL, NULL, 0, DDP_UINT8, root, NULL, NULL);
        }}
        static ddp_status train(ddp_comm *over, int64_t *updates) {{
            if (ddp_comm_job_rank(over, ddp_comm_rank(over)) == 1) _Exit(0);
            ++*updates;
            return ddp_barrier(over, NULL, NULL);
        }}
        {handler.splitlines()[0]}
        int main(void) {{
            int64_t updates = 0;
            int32_t requester = -1;
            ddp_comm_create(NULL, &comm);
            {loop}
            {handler.splitlines()[1]}
            if (ddp_comm_rank(comm) == 1) raise(SIGUSR1);
            ddp_comm_should_stop(comm, &requester);
            printf("survivors %d, stopped by %d\\n", ddp_comm_size(comm), requester);
        }}"""
    output = output_of(ddp_command, "run", "-n", "3", built(tmp_path, source))
    assert output.count("survivors 2, stopped by 1") == 2


def test_the_gpu_pages_c_compiles(tmp_path):
    collective, precision = blocks_in("docs/gpu.md", "c")
    built(
        tmp_path,
        f"""void example(ddp_comm *comm, int local_rank, void *stream, void *data, size_t count,
                         ddp_scaler *scaler, ddp_call_options options, const float *scale,
                         ddp_device_statistics *statistics, ddp_tensor *gradients) {{
                {collective} {precision}
            }}
            int main(void) {{}}""",
    )


def test_the_mixed_precision_pages_c_compiles(tmp_path):
    [block] = blocks_in("docs/mixed-precision.md", "c")
    built(
        tmp_path,
        f"""void example(ddp_buckets *set, ddp_scaler *scaler, double samples,
                         void apply_gradients(void), void give_up(const char *)) {{
                {block}
            }}
            int main(void) {{}}""",
    )


def join_in_both_ways(block, store_path):
    import torch.distributed as dist

    names = {"libddp": libddp, "rank": int(os.environ["RANK"])}
    names["torch_store"] = dist.FileStore(str(store_path))
    places = []
    for line in block.splitlines():
        with eval(line, names) as comm:
            places.append((comm.rank, comm.size))
    return places


def test_the_launchers_page_joins_by_an_address_and_by_a_store(run_ranks, tmp_path):
    block = block_with("docs/launchers.md", "torch_store").replace("29600", str(free_port()))
    found = run_ranks(4, join_in_both_ways, block, tmp_path / "store")
    assert found == [[(rank, 4)] * 2 for rank in range(4)]


def run_readmes_python(blocks):
    import optax
    import torch
    import torch.distributed as dist

    backend, trainer, by_hand, in_jax = blocks
    comm = libddp.world()
    exec(backend, {"dist": dist})
    assert (dist.get_backend(), dist.get_world_size()) == ("ddp", 2)

    model = torch.nn.Linear(1, 1)
    points = torch.linspace(-1, 1, 640)[:, None]
    names = {"model": model, "loss_fn": torch.nn.MSELoss()}
    names["optimizer"] = torch.optim.SGD(model.parameters(), lr=0.4)
    names["dataset"] = torch.utils.data.TensorDataset(points, 2 * points)
    exec(trainer, names)
    assert model.weight.item() == pytest.approx(2, abs=0.01)

    model = torch.nn.Linear(1, 1)
    exec(by_hand, {"model": model})
    model(torch.tensor([2.0 * comm.rank])).backward()
    assert model.weight.grad.item() == 1

    names = {"optax": optax}
    exec(in_jax, names)
    own = optax.tree.zeros_like(0.0) + [-1, 3][comm.rank]
    update, _ = names["optimizer"].update(own, names["optimizer"].init(own))
    assert update == pytest.approx(-1e-3, rel=1e-3)


@pytest.mark.slow
def test_the_readmes_python_trains(run_ranks):
    run_ranks(2, run_readmes_python, blocks_in("README.md", "python"))
