#!/bin/bash
# A study as a Slurm array, in which every task takes its share of the trials:
#   sbatch --array=1-8 examples/study_array.sh main --data cifar10 --out runs/main
# Submit it again to finish what a killed task has left, or after adding seeds to the study's file.
#SBATCH --job-name=acatool-study
#SBATCH --gpus=1
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --requeue
set -eu
exec acatool study "$@" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_MAX"
