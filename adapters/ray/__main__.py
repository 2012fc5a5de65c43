"""`python -m libddp.ray -n N SCRIPT`: runs a script on the ranks of a WorkerGroup."""

import argparse
import os
import runpy
import sys

from libddp.ray import WorkerGroup


def run_script(folder: str, argv: list[str]) -> None:
    if os.path.isdir(folder):  # under `ray job submit`, each node has its own copy elsewhere
        os.chdir(folder)
    sys.argv = list(argv)
    sys.path.insert(0, os.path.dirname(os.path.abspath(argv[0])))
    runpy.run_path(argv[0], run_name="__main__")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m libddp.ray", description="Runs a script on N ranks, as actors of Ray."
    )
    parser.add_argument("-n", "--ranks", type=int, required=True, help="the number of workers")
    parser.add_argument("--cpus-per-worker", type=float, default=1, metavar="N")
    parser.add_argument("--gpus-per-worker", type=int, default=0, metavar="N")
    parser.add_argument("--servers", type=int, default=0, metavar="K", help="dedicated servers")
    parser.add_argument("--max-retries", type=int, default=0, metavar="N", help="after a death")
    parser.add_argument("--name", help="of the placement group")
    parser.add_argument("script", help="a path that every node has")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's")
    options = vars(parser.parse_args())
    argv = [options.pop("script"), *options.pop("arguments")]
    if not os.path.isfile(argv[0]):
        parser.error(f"there is no script {argv[0]}")
    with WorkerGroup(options.pop("ranks"), **options) as group:
        group.run(run_script, os.getcwd(), argv)


if __name__ == "__main__":
    main()
