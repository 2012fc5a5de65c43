"""As torch_script.py, with no framework to import."""

import json

from numpy_operator import ExactLine

import libddp.trainer

config = libddp.trainer.Config.from_args()
job = libddp.trainer.init(config)
with ExactLine(config) as line:
    line.fit()
(config.output_dir / f"rank-{job.rank}.json").write_text(json.dumps(line.weights.tolist()))
