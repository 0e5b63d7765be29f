"""Starting jobs in Kaldi's calling form, on this machine or through Slurm."""
