"""Makes asynchronous training repeatable, whichever worker the system favours."""

import libddp


class Turns:
    """The workers make `length` updates each, in the order of their ranks, round after round.

    Each must make the same number of updates, a multiple of `length`.
    """

    def __init__(self, length):
        self._length, self._updates = length, 0
        self._side = libddp.Communicator()

    def before_update(self, *_):
        if self._updates % self._length == 0:
            self._let_pass(self._side.rank)

    def after_update(self, *_):
        self._updates += 1
        if self._updates % self._length == 0:
            self._let_pass(self._side.size - self._side.rank)

    def _let_pass(self, turns):
        for _ in range(turns):
            self._side.barrier()
