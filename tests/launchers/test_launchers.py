"""Real launchers start real ranks, which must form exactly the jobs that were launched."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import same_model
import slurm
from shared_support import free_port

RANK_PROGRAM = Path(__file__).with_name("launched_rank.py")
LAUNCHER_PREFIXES = (
    "RANK",
    "WORLD_",
    "LOCAL_",
    "MASTER_",
    "TORCHELASTIC_",
    "SLURM_",
    "PMI",
    "MPI_",
)
ENVIRONMENT = {
    **{name: text for name, text in os.environ.items() if not name.startswith(LAUNCHER_PREFIXES)},
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "LIBDDP_TIMEOUT": "100",
}


def find(program):
    path = shutil.which(program)
    assert path, f"{program} is not on the PATH. scripts/test installs it."
    return path


def torchrun(size, *options):
    options = options or ("--standalone", "--local-addr=127.0.0.1")
    program = [sys.executable, "-m", "torch.distributed.run"]
    return [*program, f"--nproc-per-node={size}", "--no-python", *options]


def open_mpi(size):
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    return [find("mpirun.openmpi"), *options, "--mca", "oob_tcp_if_include", "lo", "-n", size]


def mpich(size, hosts="127.0.0.1"):
    options = ["-launcher", "fork", "-localhost", "127.0.0.1", "-hosts", hosts]
    return [find("mpiexec.mpich"), *options, "-n", size]


def srun_task(rank, size, step=0, nodes=1):
    """The variables that srun(1) documents."""
    return [
        "env",
        "SLURM_JOB_ID=" + str(os.getpid()),
        f"SLURM_STEP_ID={step}",
        f"SLURM_PROCID={rank}",
        f"SLURM_NTASKS={size}",
        f"SLURM_STEP_NUM_TASKS={size}",
        f"SLURM_STEP_NUM_NODES={nodes}",
    ]


MPI_LAUNCHERS = pytest.mark.parametrize(
    ("mpirun", "rank_variable"),
    [(open_mpi, "OMPI_COMM_WORLD_RANK"), (mpich, "PMI_RANK")],
    ids=["open_mpi", "mpich"],
)


def stop(process):
    # SIGTERM first: launchers pass it on to ranks that have sessions of their own.
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)


class Ranks:
    def __init__(self, folder):
        self.folder = folder

    def program(self, scenario="plain", *arguments):
        return [sys.executable, RANK_PROGRAM, scenario, self.folder, *arguments]

    def run(self, *commands):
        """Runs the commands at the same time, and returns every rank's report."""
        with contextlib.ExitStack() as cleanup:
            processes = []
            for number, command in enumerate(commands):
                # Two mpiruns that start together race to make a common session folder.
                scratch = self.folder / str(number)
                scratch.mkdir()
                process = subprocess.Popen(
                    [str(word) for word in command],
                    env={**ENVIRONMENT, "TMPDIR": str(scratch)},
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,
                )
                cleanup.callback(stop, process)
                processes.append(process)
            assert [process.wait(200) for process in processes] == [0] * len(commands)
        return [json.loads(path.read_text()) for path in self.folder.glob("*.json")]


@pytest.fixture
def ranks(tmp_path_factory):
    return Ranks(tmp_path_factory.mktemp("job"))


def assert_jobs(reports, sizes, rank_variable, job_of=lambda report: report["parent"]):
    """Each rank must have gathered the pids of its own job, in the launcher's order."""
    jobs = {}
    for report in reports:
        assert "error" not in report, report["message"]
        assert report["rank"] == int(report["environment"][rank_variable])
        jobs.setdefault(job_of(report), []).append(report)
    assert sorted(map(len, jobs.values())) == sizes
    for job in jobs.values():
        pids = [report["pid"] for report in sorted(job, key=lambda report: report["rank"])]
        assert [report["pids"] for report in job] == [pids] * len(job)


def test_torchrun_whose_store_holds_the_master_port(ranks):
    launcher = torchrun(3, "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    assert_jobs(ranks.run(launcher + ranks.program()), [3], "RANK")


@pytest.mark.slow
def test_torchrun_beside_torch_distributed_and_through_its_store(ranks):
    assert_jobs(ranks.run(torchrun(2) + ranks.program("beside_torch")), [2], "RANK")


@pytest.mark.slow
def test_torchrun_restart(ranks):
    launcher = [*torchrun(2), "--max-restarts=1"]
    reports = ranks.run(launcher + ranks.program("restarted"))
    assert_jobs(reports, [2], "RANK")
    assert {report["environment"]["TORCHELASTIC_RESTART_COUNT"] for report in reports} == {"1"}


@pytest.mark.slow
def test_torchrun_inside_mpirun(ranks):
    assert_jobs(ranks.run(open_mpi(2) + torchrun(2) + ranks.program()), [2, 2], "RANK")


@MPI_LAUNCHERS
def test_mpirun_with_more_ranks_than_cores(ranks, mpirun, rank_variable):
    one_core = [find("taskset"), "--cpu-list", min(os.sched_getaffinity(0))]
    assert_jobs(ranks.run(one_core + mpirun(5) + ranks.program()), [5], rank_variable)


@MPI_LAUNCHERS
def test_two_mpiruns_that_inherit_one_job_name_stay_apart(ranks, mpirun, rank_variable):
    launcher = ["env", "LIBDDP_JOB=inherited", *mpirun(2)]
    jobs = [launcher + ranks.program("crossed", rank_variable, early) for early in (0, 1)]
    assert_jobs(ranks.run(*jobs), [2, 2], rank_variable)


@MPI_LAUNCHERS
def test_mpirun_of_a_wrapper_that_closes_descriptors(ranks, mpirun, rank_variable):
    wrapper = [sys.executable, "-c", "import subprocess, sys; subprocess.check_call(sys.argv[1:])"]
    reports = ranks.run(mpirun(2) + wrapper + ranks.program())
    assert_jobs(reports, [2], rank_variable, job_of=lambda report: 0)


@MPI_LAUNCHERS
def test_mpirun_inside_ddp_run(ranks, ddp_command, mpirun, rank_variable):
    reports = ranks.run([ddp_command, "run", "-n", 1, *mpirun(2), *ranks.program()])
    assert_jobs(reports, [2], rank_variable)


@MPI_LAUNCHERS
def test_ddp_run_inside_mpirun(ranks, ddp_command, mpirun, rank_variable):
    reports = ranks.run([*mpirun(2), ddp_command, "run", "-n", 2, *ranks.program()])
    assert_jobs(reports, [2, 2], "RANK", lambda report: report["environment"][rank_variable])


def test_mpich_on_two_hosts_says_that_it_needs_an_address(ranks):
    reports = ranks.run(mpich(2, hosts="127.0.0.1,127.0.0.2") + ranks.program())
    assert [report.get("error") for report in reports] == ["SettingError"] * 2
    assert all("Set LIBDDP_ADDRESS" in report["message"] for report in reports)


def test_mpich_on_two_hosts_with_an_address(ranks):
    variables = ["env", f"LIBDDP_ADDRESS=127.0.0.1:{free_port()}", "LIBDDP_HOST_RANKS=1"]
    reports = ranks.run(variables + mpich(2, hosts="127.0.0.1,127.0.0.2") + ranks.program())
    assert_jobs(reports, [2], "PMI_RANK", job_of=lambda report: 0)


@MPI_LAUNCHERS
def test_doctor_under_mpirun(ranks, ddp_command, capfd, mpirun, rank_variable):
    ranks.run([*mpirun(2), ddp_command, "doctor"])
    assert "2 ranks, first rank 0\nNo problems found.\n" in capfd.readouterr().out


def test_two_srun_steps(ranks):
    tasks = [
        srun_task(rank, 2, step) + ranks.program("crossed", "SLURM_PROCID", step)
        for step in (0, 1)
        for rank in (0, 1)
    ]
    reports = ranks.run(*tasks)
    assert_jobs(reports, [2, 2], "SLURM_PROCID", lambda r: r["environment"]["SLURM_STEP_ID"])


def test_srun_on_two_nodes(ranks):
    nodes = ["SLURM_STEP_NODELIST=127.0.0.[1-2]", "LIBDDP_HOST_RANKS=1"]
    reports = ranks.run(*[srun_task(rank, 2, nodes=2) + nodes + ranks.program() for rank in (0, 1)])
    assert_jobs(reports, [2], "SLURM_PROCID")


def test_a_batch_script_of_many_tasks_is_a_world_of_one(ranks):
    batch = ["env", "SLURM_JOB_ID=7", "SLURM_PROCID=0", "SLURM_NTASKS=8", "SLURM_NNODES=2"]
    assert_jobs(ranks.run(batch + ranks.program()), [1], "SLURM_PROCID")


def test_multiprocessing_spawn(ranks):
    assert_jobs(ranks.run(ranks.program("spawn", 3, free_port())), [3], "RANK")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A real Slurm, or None."""
    if slurm.obstacle():
        yield None
        return
    with contextlib.closing(slurm.Slurm(tmp_path_factory.mktemp("slurm"))) as started:
        started.wait_until(lambda: started.ask("sinfo", "--noheader", "--format=%t") == "idle")
        yield started


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["python", "ddp run", "torchrun", "mpirun", "srun"])
def test_one_script_gives_the_same_model(request, ranks, ddp_command, launcher):
    size, output = 1 if launcher == "python" else 2, ranks.folder / "output"
    if launcher == "srun":
        real = request.getfixturevalue("cluster")
        starts = [[*real.prefix, "srun", "-n", 2]] if real else [srun_task(0, 2), srun_task(1, 2)]
    else:
        ddp_run = [ddp_command, "run", "-n", 2]
        starts = [
            {"ddp run": ddp_run, "torchrun": torchrun(2), "mpirun": open_mpi(2)}.get(launcher, [])
        ]
    ranks.run(*[[*start, sys.executable, *same_model.arguments(output, size)] for start in starts])
    same_model.assert_same_model(output, size)


@pytest.mark.slow
def test_the_batch_script_saves_on_slurms_warning_and_resumes(cluster, ddp_command, tmp_path):
    if cluster is None:
        pytest.skip(slurm.obstacle())
    script = [RANK_PROGRAM.with_name("waiting_script.py"), "epochs=3", "train_batch_size=3"]
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    path = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"
    options = ["--parsable", "--nodes=1", "--ntasks-per-node=2", f"--output={tmp_path}/log"]
    example = Path(__file__).parents[2] / "examples" / "slurm.sbatch"
    submit = ["env", path, "sbatch", *options, example, *script, f"output_dir={broken}"]

    jobs = [cluster.ask(*submit) for _ in range(2)]
    cluster.wait_until(lambda: len(list(broken.glob("waiting-*"))) == 2)
    # As the warning does, this signals the steps and not the batch script.
    cluster.ask("scancel", "--signal=USR1", jobs[0])
    cluster.wait_until(lambda: not cluster.ask("squeue", "--noheader"))
    for job in jobs:
        assert "JobState=COMPLETED" in cluster.ask("scontrol", "show", "job", job)
    starts = sorted(path.name for path in broken.glob("start-*"))
    assert starts == [f"start-{step}-rank-{rank}" for step in (0, 5) for rank in (0, 1)]

    unbroken = [ddp_command, "run", "-n", "2", *script, f"output_dir={whole}"]
    subprocess.run(unbroken, env=ENVIRONMENT, check=True, timeout=200)
    assert (broken / "rank-1.npy").read_bytes() == (whole / "rank-0.npy").read_bytes()
