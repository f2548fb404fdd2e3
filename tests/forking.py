"""Run scripts in processes that end as a real app's does, but import torch and Flower only once.

Each line of the input has a folder and a script. Each exit code is written to the output.
"""

import json
import os
import sys

# Nothing here may compute with torch: a forked process would wait for threads that it lacks.
import torch._dynamo  # noqa: F401

import flwr_nmi.flower.legacy  # noqa: F401


def fork_for_each_script():
    """Return the script in a forked process, and an empty one here once the input ends."""
    for line in sys.stdin:
        folder, script = json.loads(line)
        if (child := os.fork()) == 0:
            os.chdir(folder)
            os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
            return script
        _, status = os.waitpid(child, 0)
        print(os.waitstatus_to_exitcode(status), flush=True)
    return ""


if __name__ == "__main__":
    exec(fork_for_each_script())
