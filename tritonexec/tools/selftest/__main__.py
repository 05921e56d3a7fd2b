"""The worker: runs the named checks until one fails, and prints a line of JSON for each."""

import json
import os
import sys

from tritonexec.tools.selftest.checks import problems

replies = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)  # What a library prints must not be taken for a reply.
for problem in problems(sys.argv[2:], sys.argv[1]):
    print(json.dumps(problem), file=replies)
