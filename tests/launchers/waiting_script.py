"""Trains with no framework. In its first job it stays at step 5 until Slurm's warning comes."""

import os
import time

import numpy as np
from numpy_operator import Line

import libddp.trainer
from libddp.trainer import Callback, Config


class Watch(Callback):
    def on_start(self, operator):
        (config.output_dir / f"start-{operator.steps}-rank-{operator.comm.rank}").touch()

    def on_step(self, operator):
        if operator.steps == 5 and os.environ.get("SLURM_JOB_ID"):
            (config.output_dir / f"waiting-{operator.comm.rank}").touch()
            while not operator.comm.should_stop():
                time.sleep(0.05)
            operator.comm.request_stop()


config = Config.from_args()
libddp.trainer.init(config)
with Line(config) as line:
    line.fit(callbacks=[Watch()])
    np.save(config.output_dir / f"rank-{line.comm.rank}.npy", line.weights)
