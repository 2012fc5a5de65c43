"""The Python rank of the job that check.py describes."""

import struct
import sys
from array import array

import libddp

SAMPLES, INPUTS, HIDDEN, STEPS = 50, 3, 8, 200
COUNTS = {"hidden.weight": 24, "hidden.bias": 8, "output.weight": 8, "output.bias": 1}


def noise(k):
    return ((k * k * 31 + k * 17 + 7) % 101 - 50) / 64


def learn(sample, parameters, gradients):
    """Adds a sample's gradient, and returns its loss."""
    w, b, v, c = parameters
    x = [noise(1000 + INPUTS * sample + i) for i in range(INPUTS)]
    sums = [sum((w[j * INPUTS + i] * x[i] for i in range(INPUTS)), b[j]) for j in range(HIDDEN)]
    active = [j for j in range(HIDDEN) if sums[j] > 0]
    miss = sum((v[j] * sums[j] for j in active), c[0]) - (x[0] * x[1] + x[2])
    gradients[3][0] += miss
    for j in active:
        gradients[2][j] += miss * sums[j]
        gradients[1][j] += miss * v[j]
        for i in range(INPUTS):
            gradients[0][j * INPUTS + i] += miss * v[j] * x[i]
    return miss * miss / 2


def train(comm, buckets):
    parameters = []
    for t, (name, count) in enumerate(COUNTS.items()):
        parameters.append(array("d", (noise(100 * t + e) * (comm.rank == 0) for e in range(count))))
        comm.broadcast(parameters[t], root=0)
        buckets.declare(name, count, "float64")
    buckets.commit()
    gradients = [memoryview(buckets.gradient(t)).cast("B").cast("d") for t in range(len(COUNTS))]

    samples, losses = range(comm.rank, SAMPLES, comm.size), []
    for _ in range(STEPS):
        buckets.begin(weight=len(samples), multiplier=1)
        for gradient in gradients:
            gradient[:] = array("d", [0] * len(gradient))
        loss = array("d", [sum(learn(sample, parameters, gradients) for sample in samples)])
        for t in reversed(range(len(COUNTS))):
            buckets.ready(t)
        buckets.finish()
        for parameter, gradient in zip(parameters, gradients, strict=True):
            for e, slope in enumerate(gradient):
                parameter[e] -= 0.25 * slope
        comm.allreduce(loss)
        losses.append(loss[0] / SAMPLES)
    return [losses[0], losses[-1], *(value for parameter in parameters for value in parameter)]


with libddp.Communicator() as comm, libddp.Buckets(comm, bucket_bytes=128) as buckets:
    words = [struct.pack(">d", value).hex() for value in train(comm, buckets)]
    sys.stdout.write(f"python {comm.rank} {' '.join(words)}\n")
