"""Examples that are not whole programs run, or for a GPU compile, inside a frame."""

import re
import shlex
import socket
from pathlib import Path

import pytest
from source_tree import HEADER, ROOT, files_in, output_of

import libddp


def blocks_in(page, language):
    text = (ROOT / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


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


def test_each_ddp_command_of_a_page_has_only_options_that_exist(ddp_command):
    pages = ["README.md", *files_in("docs", ".md")]
    text = "".join(block for page in pages for block in blocks_in(page, "sh"))
    for command in ("run", "serve", "bench", "doctor"):
        usage = output_of(ddp_command, command, "--help")
        # Each option, with its value if it has one, up to the program.
        shown = re.findall(rf"\bddp {command}((?: -[-\w]+(?: [^-\s]\S*)?)*)", text)
        options = set(re.findall(r" (-[-\w]+)", "".join(shown)))
        assert options and options <= set(re.findall(r" (--?[a-z][-a-z]*)", usage)), command


def test_the_readmes_two_nodes_make_one_job(ddp_command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    [block] = [block for block in blocks_in("README.md", "sh") if "--nnodes" in block]
    block = block.replace("node0:29400", address).replace("train.py", "printenv RANK")
    block = re.sub(r"^ddp(.*?)#.*", rf"{shlex.quote(ddp_command)}\1&", block, flags=re.MULTILINE)
    ranks = output_of("sh", "-c", f"export LIBDDP_TIMEOUT=60\n{block}wait").split()
    assert sorted(map(int, ranks)) == list(range(8))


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
