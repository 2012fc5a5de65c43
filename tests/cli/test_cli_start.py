"""What `ddp run` starts, and with which variables."""

import json
import os
import resource
import signal
import sys

import pytest
from cli_jobs import script

DESCRIBE = script("""
    import json
    facts = {**os.environ, "cpus": sorted(os.sched_getaffinity(0)), "arguments": sys.argv[1:]}
    with open(f"{rank}.json", "w") as file:
        json.dump(facts, file)
""")
CPUS = sorted(os.sched_getaffinity(0))


def describe(jobs, ranks, *options, arguments=(), **keywords):
    result = jobs.run("run", "-n", ranks, *options, *DESCRIBE, *arguments, **keywords)
    assert (result.returncode, result.stderr) == (0, "")
    return [json.loads((jobs.folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def test_ranks_get_torchruns_variables_in_place_of_inherited_ones(jobs):
    outer = {"RANK": 7, "GROUP_RANK": 1, "TORCHELASTIC_RUN_ID": "a", "TORCHELASTIC_X": "b"}
    ranks = describe(jobs, 3, env=outer | {"LIBDDP_JOB": "outer"})
    for rank, facts in enumerate(ranks):
        assert facts["RANK"] == facts["LOCAL_RANK"] == str(rank)
        assert facts["WORLD_SIZE"] == facts["LOCAL_WORLD_SIZE"] == "3"
        assert (facts["GROUP_RANK"], facts["MASTER_ADDR"]) == ("0", "127.0.0.1")
        assert not [name for name in facts if name.startswith("TORCHELASTIC_")]
    assert len({(facts["MASTER_PORT"], facts["LIBDDP_JOB"]) for facts in ranks}) == 1
    [other] = describe(jobs, 1, "--port", 29501)
    assert other["MASTER_PORT"] == "29501"
    assert len({"outer", ranks[0]["LIBDDP_JOB"], other["LIBDDP_JOB"]}) == 3


def test_ucxs_hooks_are_off_unless_the_user_chose(jobs):
    off = {"UCX_MEM_EVENTS": "n", "UCX_HANDLE_ERRORS": "none", "UCX_DEBUG_SIGNO": "0"}
    chosen = {"UCX_MEM_EVENTS": "y", "UCX_HANDLE_ERRORS": "bt", "UCX_DEBUG_SIGNO": "1"}
    assert describe(jobs, 1, env=dict.fromkeys(off))[0].items() >= off.items()
    assert describe(jobs, 1, env=chosen)[0].items() >= chosen.items()


def test_each_job_gets_a_new_token_unless_the_user_has_one(jobs):
    def tokens(chosen):
        return {facts["LIBDDP_TOKEN"] for facts in describe(jobs, 2, env={"LIBDDP_TOKEN": chosen})}

    [first], [second] = tokens(None), tokens(None)
    assert first != second and len(first) == 32
    assert tokens("mine") == {"mine"}


def test_arguments_reach_the_program_untouched(jobs):
    arguments = ["-n", "5", "--help", "", "a b", "$HOME;*"]
    assert describe(jobs, 1, "--", arguments=arguments)[0]["arguments"] == arguments


def test_threads_are_shared_out_unless_the_user_chose(jobs):
    def threads(ranks, cpus, chosen=None):
        def confine():
            os.sched_setaffinity(0, cpus)

        facts = describe(jobs, ranks, env={"OMP_NUM_THREADS": chosen}, preexec_fn=confine)
        return int(facts[0]["OMP_NUM_THREADS"])

    usable = threads(1, CPUS)
    assert 1 <= usable <= len(CPUS)
    assert threads(2, CPUS) == max(usable // 2, 1)
    assert threads(1, CPUS[:1]) == threads(3, CPUS[:1]) == 1
    assert threads(2, CPUS, chosen=5) == 5


@pytest.mark.parametrize(
    ("groups", "files", "threads"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "1200000 100000", "a/cpu.max": "850000 100000"}, 4),
        ("0::/outside", {"cpu.max": "50000 100000"}, 1),
        (
            "3:cpuset:/other\n2:cpu,cpuacct:/a",
            {"cpu/a/cpu.cfs_quota_us": "300000", "cpu/a/cpu.cfs_period_us": "50000"},
            3,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_threads_follow_the_cgroup_quota(jobs, preload, groups, files, threads):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": groups}).items():
        (jobs.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (jobs.folder / name).write_text(text + "\n")
    variables = preload("mock_machine.c") | {"OMP_NUM_THREADS": None}
    assert describe(jobs, 2, env=variables)[0]["OMP_NUM_THREADS"] == str(threads)


def test_pinned_ranks_get_equal_shares(jobs):
    assert describe(jobs, 2)[1]["cpus"] == CPUS
    share = max(len(CPUS) // 2, 1)
    pinned = [facts["cpus"] for facts in describe(jobs, 2, "--pin")]
    assert pinned == [CPUS[:share], CPUS[share : 2 * share] or CPUS]


def test_only_rank_0_reads_standard_input(jobs):
    program = script("""
        if rank == 0:
            await_exit("1")
        print(rank, repr(sys.stdin.read()))
        announce(str(rank))
    """)
    assert jobs.run("run", "-n2", *program, input=b"text").stdout == "1 ''\n0 'text'\n"


def test_ranks_inherit_the_callers_signals_and_descriptors_only(jobs):
    def as_nohup_would():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    for show in (["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"], ["ls", "/proc/self/fd"]):
        alone = jobs.run(command=show, preexec_fn=as_nohup_would)
        launched = jobs.run("run", "-n", 1, "--tag", *show, preexec_fn=as_nohup_would)
        assert launched.stdout.replace("[0] ", "") == alone.stdout


def test_a_python_file_runs_with_the_python_beside_ddp(jobs, ddp_command):
    (jobs.folder / "where.py").write_text("import sys; print(sys.prefix)")
    result = jobs.run("run", "-n", 1, "where.py", command=[ddp_command], env={"PATH": "/nowhere"})
    assert result.stdout == f"{sys.prefix}\n"


def test_a_python_file_otherwise_runs_with_the_one_on_path_or_the_one_named(jobs, ddp_binary):
    (jobs.folder / "train.py").touch()
    python = jobs.folder / "python3"
    python.write_text('#!/bin/sh\necho ran "$@"\n')
    python.chmod(0o755)
    on_path = jobs.run(
        "run", "-n1", "train.py", "x", command=[ddp_binary], env={"PATH": jobs.folder}
    )
    named = jobs.run("run", "-n1", "--python", python, "train.py", "x")
    assert on_path.stdout == named.stdout == "ran train.py x\n"


@pytest.mark.parametrize(
    ("program", "code", "cause"),
    [
        ("no-such-program", 127, "not on PATH"),
        ("./absent", 127, "no such file"),
        ("absent.py", 127, "cannot read absent.py"),
        ("orphan", 127, "write ./orphan"),
        ("./orphan", 127, "interpreter"),
        ("./plain", 126, "executable file"),
    ],
)
def test_a_program_that_cannot_run_gives_one_error(jobs, program, code, cause):
    (jobs.folder / "plain").touch()
    (jobs.folder / "orphan").write_text("#!/no/such/interpreter\n")
    (jobs.folder / "orphan").chmod(0o755)
    result = jobs.run("run", "-n", 4, "--tag", program, env={"PATH": "/usr/bin:/bin"})
    [message] = result.stderr.splitlines()
    assert result.returncode == code and cause in message


def test_running_out_of_descriptors_stops_the_ranks_that_started(jobs):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))

    result = jobs.run("run", "-n", 32, "--tag", "sleep", 300, preexec_fn=limit)
    [message] = result.stderr.splitlines()
    assert result.returncode == 1 and "ulimit -n" in message


def test_torch_distributed_joins_with_these_variables(jobs):
    (jobs.folder / "join.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "value = torch.tensor(dist.get_rank() + 1)\n"
        "dist.all_reduce(value)\n"
        "print(value.item())\n"
        "dist.destroy_process_group()\n"
    )
    result = jobs.run("run", "-n", 2, "--tag", sys.executable, "join.py")
    assert sorted(result.stdout.splitlines()) == ["[0] 3", "[1] 3"], result.stderr
