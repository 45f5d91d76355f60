#!/usr/bin/env bash
# One task for each GPU:  sbatch examples/slurm.sh train.py --its --arguments
# With fit(save_dir=..., resume=True) in the script, a requeued or restarted job carries on where it stopped.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The ranks get these 300 s for their last step and its save. No torchrun stands between, to kill them after 30.
#SBATCH --signal=B:USR1@300
set -uo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((15000 + SLURM_JOB_ID % 15000)) OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

ending=""
trap 'ending=requeue; echo "Saving before the time limit."; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# On preemption or scancel, Slurm signals the ranks itself and decides whether the job comes back.
trap 'ending=stop' TERM

for attempt in 1 2 3 4; do
    srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" bash -c \
        'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS exec python "$@"' rank "$@" &
    step=$!
    while kill -0 $step 2>/dev/null; do wait $step; done  # A trap cuts `wait` short.
    wait $step && exit 0
    status=$?
    [[ $ending == requeue ]] && scontrol requeue "$SLURM_JOB_ID"
    [[ -n $ending ]] && break
    echo "Attempt $attempt ended with status $status."
done
exit $status
