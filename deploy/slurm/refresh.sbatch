#!/bin/bash
# Brings the joins and aggregates up to date:  sbatch refresh.sbatch CONFIG
# It needs no GPU, and no retries, since the next refresh counts whatever this one did not.
#SBATCH --job-name=xdeepfm-refresh
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --output=xdeepfm-refresh.out
#SBATCH --open-mode=append
exec xdeepfm refresh "$1"
