"""One job, four languages: check.py C_RANK RUST_RANK GO_RANK. `scripts/test languages` runs it.

A C, a Python, a Rust and a Go rank train a network of 3 inputs, 8 rectified units and 1 output on
50 samples, of which rank r has every size-th from r. Rank 0 broadcasts the first parameters, and
the gradients go through buckets. All numbers are float64. Each rank prints its language, its rank,
and the bits of the first loss, the last loss and the parameters.

The ranks must end with identical bits, which agree with the same training in this one process.
"""

import shlex
import struct
import subprocess
import sys
from pathlib import Path

STEPS, RATE = 200, 0.25
# The ranks sum the samples in another order than one process does.
TOLERANCE = 1e-10


def noise(k):
    return ((k * k * 31 + k * 17 + 7) % 101 - 50) / 64


def dot(first, second):
    return sum(a * b for a, b in zip(first, second, strict=True))


def train_without_libddp():
    """On the whole batch, with each bias as the weight of a constant input."""
    inputs = [[noise(1000 + 3 * s + i) for i in range(3)] + [1] for s in range(50)]
    targets = [x[0] * x[1] + x[2] for x in inputs]
    units = [[noise(3 * j + i) for i in range(3)] + [noise(100 + j)] for j in range(8)]
    output = [noise(200 + j) for j in range(8)] + [noise(300)]

    def descend(weights, slopes, rows):
        columns = zip(weights, zip(*rows, strict=True), strict=True)
        return [weight - RATE * dot(slopes, column) / len(rows) for weight, column in columns]

    losses = []
    for _ in range(STEPS):
        hidden = [[max(0, dot(unit, x)) for unit in units] + [1] for x in inputs]
        misses = [dot(output, h) - target for h, target in zip(hidden, targets, strict=True)]
        losses.append(dot(misses, misses) / 2 / len(inputs))
        for j, unit in enumerate(units):
            slopes = [e * output[j] * (h[j] > 0) for e, h in zip(misses, hidden, strict=True)]
            units[j] = descend(unit, slopes, inputs)
        output = descend(output, misses, hidden)
    weights = [weight for unit in units for weight in unit[:3]]
    return [losses[0], losses[-1], *weights, *(unit[3] for unit in units), *output]


def run_job(commands, languages):
    """The words that each rank prints after its language and rank."""
    cases = [f"{r}) exec {shlex.join(commands[name])};;" for r, name in enumerate(languages)]
    choose = f"case $RANK in {' '.join(cases)} esac"
    launch = ["ddp", "run", "-n", str(len(languages)), "sh", "-c", choose]
    output = subprocess.run(launch, stdout=subprocess.PIPE, text=True, timeout=600, check=True)
    lines = sorted((line.split() for line in output.stdout.splitlines()), key=lambda line: line[1])
    assert [line[0] for line in lines] == languages, output.stdout
    return [line[2:] for line in lines]


def main(c, rust, go):
    python = [sys.executable, str(Path(__file__).with_name("rank.py"))]
    commands = {"c": [c], "python": python, "rust": [rust], "go": [go]}
    expected = train_without_libddp()
    assert expected[1] < expected[0] / 20, f"the loss went from {expected[0]} to {expected[1]}"
    names = list(commands)
    # Each language is the root once.
    for languages in (names[first:] + names[:first] for first in range(len(names))):
        ends = run_job(commands, languages)
        for language, end in zip(languages, ends, strict=True):
            assert end == ends[0], f"{language} and {languages[0]} differ:\n{end}\n{ends[0]}"
        values = [struct.unpack(">d", bytes.fromhex(word))[0] for word in ends[0]]
        gaps = [abs(value - wanted) for value, wanted in zip(values, expected, strict=True)]
        assert all(gap <= TOLERANCE for gap in gaps), f"one process got\n{expected}, not\n{values}"
        print(f"{', '.join(languages)}: identical bits, within {max(gaps):.1e} of one process")


if __name__ == "__main__":
    main(*sys.argv[1:])
