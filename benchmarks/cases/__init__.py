"""One file for each benchmark. Its docstring is its help, and it has two functions.

`add_arguments(parser)` declares its options. `run(options)` prints its figures and returns them as a
dictionary, which the runner writes to --json. If that has any "failed_checks", the exit status is 1.
"""
