"""The entry points: the `xdeepfm` command, and the scripts for spark-submit and torchrun.

spark-submit puts this folder on the path, so no file here may have the name of a library.
"""
