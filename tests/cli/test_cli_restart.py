"""`ddp run --max-restarts` on one node. tests/hosts has several."""

import signal
import sys

from cli_jobs import finish, script

PRINT = "echo $LIBDDP_GENERATION $LIBDDP_JOB $LIBDDP_TOKEN"


def test_each_generation_has_its_number_and_a_new_name_and_token(jobs):
    source = f"{PRINT}; [ $LIBDDP_GENERATION = 2 ] || [ $RANK = 0 ]"
    options = ["-n", 2, "--max-restarts", 5]
    result = jobs.run("run", *options, "sh", "-c", source, env={"LIBDDP_TOKEN": None})
    numbers, names, tokens = zip(*map(str.split, result.stdout.splitlines()), strict=True)
    assert (result.returncode, "".join(numbers)) == (0, "001122")
    assert len(set(names)) == len(set(tokens)) == len(set(zip(numbers, names, strict=True))) == 3


def test_the_last_failure_gives_the_exit_code(jobs):
    source = "exit $((3 + LIBDDP_GENERATION))"
    result = jobs.run("run", "-n", 1, "--tag", "--max-restarts", 2, "sh", "-c", source)
    assert result.returncode == 5
    assert result.stderr.count("restart") == 2 and result.stderr.endswith("with code 5.\n")


def test_nothing_of_a_generation_is_left_when_the_next_starts(jobs):
    program = script("""
        if os.environ["LIBDDP_GENERATION"] == "1":
            sys.exit(os.path.exists(f"/proc/{await_file('child')}"))
        if os.fork() == 0:
            os.setsid()
            announce("child")
            time.sleep(300)
        await_file("child")
        sys.exit(3)
    """)
    assert jobs.run("run", "-n", 1, "--max-restarts", 1, *program).returncode == 0


def test_a_process_with_an_earlier_generations_variables_cannot_join(jobs):
    (jobs.folder / "train.py").write_text(
        "import json, os, subprocess, sys, libddp\n"
        "if os.environ['RANK'] == '1' and os.environ['LIBDDP_GENERATION'] == '0':\n"
        "    ours = {k: v for k, v in os.environ.items() if k.startswith('LIBDDP_')}\n"
        "    open('old.json', 'w').write(json.dumps(ours)); sys.exit(3)\n"
        "if os.environ['RANK'] == '1':\n"
        "    old = os.environ | json.load(open('old.json'))\n"
        "    join = 'import libddp; libddp.Communicator(timeout=0.5)'\n"
        "    subprocess.run([sys.executable, '-c', join], env=old)\n"
        "libddp.Communicator().barrier()\n"
    )
    options = ["-n", 2, "--port", 29500, "--grace", 0, "--max-restarts", 1]
    result = jobs.run("run", *options, sys.executable, "train.py")
    assert result.returncode == 0 and "rank 0 never came" in result.stderr


def test_there_is_no_restart_after_a_signal_or_for_a_program_that_cannot_run(jobs):
    options = ["run", "-n", 1, "--max-restarts", 3]
    process = jobs.start(*options, *script("announce('up'); time.sleep(300)"))
    jobs.pid("up")
    process.terminate()
    stopped, missing = finish(process), jobs.run(*options, "./absent")
    assert (stopped.returncode, missing.returncode) == (-signal.SIGTERM, 127)
    assert "restart" not in stopped.stderr + missing.stderr
