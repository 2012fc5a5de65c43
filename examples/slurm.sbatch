#!/bin/bash
# Trains under Slurm, in as many jobs as it takes. For a script that calls Config.from_args():
#
#   sbatch examples/slurm.sbatch train.py --config run.toml --output-dir runs/first
#
# Two minutes before the time limit, all ranks save at one step and exit. Submit the same line again
# to resume. Jobs of one name run one after another, so you can submit several at once.
# Options before this file's name override those below.

#SBATCH --job-name=train
#SBATCH --dependency=singleton
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --open-mode=append
# On GPUs, add --gpus-per-node=4. With --gpus-per-task, NCCL cannot see the other ranks' GPUs.

set -eu
# Some releases of Slurm do not hand this on to srun.
cpus=${SLURM_CPUS_PER_TASK:-1}
export OMP_NUM_THREADS=$cpus

# SIGUSR1 is the warning above, and SIGTERM comes with scancel and preemption.
srun --cpus-per-task="$cpus" --kill-on-bad-exit python "$@" --checkpoint.signals "[SIGUSR1, SIGTERM]"
