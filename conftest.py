import os

# An interpreted warpgroup blocks one of XLA's threads while it waits on a barrier, and XLA starts
# only one for each core. With too few, a kernel of several warpgroups deadlocks.
os.environ.setdefault("PJRT_NPROC", "8")
