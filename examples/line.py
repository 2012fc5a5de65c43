"""Fits a line to points that are spread over the ranks. It needs nothing but libddp.

ddp run -n 2 examples/line.py
"""

from array import array

import libddp

POINTS = [(x / 50, 3 * x / 50 - 1) for x in range(-50, 50)]


def main() -> None:
    world = libddp.world()
    slope = intercept = 0.0
    for _ in range(100):
        gradient = array("d", [0, 0])
        for x, y in POINTS[world.rank :: world.size]:
            error = slope * x + intercept - y
            gradient[0] += error * x
            gradient[1] += error
        world.allreduce(gradient)
        slope -= gradient[0] / len(POINTS)
        intercept -= gradient[1] / len(POINTS)
    if world.rank == 0:
        print(f"slope {slope:.3f}, intercept {intercept:.3f} (ranks: {world.size})")


if __name__ == "__main__":
    main()
