"""Running a program: `run` handles the call, `child_process` owns the descriptors, `spawn` execs.

The executor is a subreaper, so a timeout can kill every descendant of the program.
"""
