"""TVM's zero-copy example, `(A + B) - C`, on the hand-written kernels of `ops/`.

    python -m graphs.zero_copy

The graph asks for a GPU for the sum and the host for the difference. With no GPU, both go to the host.
"""

from pathlib import Path

import torch

import ops
from tritonexec import graph_executor

GRAPH = Path(__file__).with_name("zero_copy.tvm.json")
FUNCTIONS = {"elemwise_add": ops.add, "elemwise_sub": ops.subtract}


def main():
    gpu = "cuda" if torch.cuda.is_available() else "cpu"
    ex = graph_executor.create(GRAPH, FUNCTIONS, [gpu, "cpu"])

    i = torch.arange(4.0)
    a, b, c = i.to(gpu, copy=True), i.to(gpu) + 1, i - 1
    total, difference = torch.empty(4, device=gpu), torch.empty(4)
    ex.set_input_zero_copy(A=a, B=b, C=c)
    ex.set_output_zero_copy(0, total)
    ex.set_output_zero_copy(1, difference)
    print("kernels:", ", ".join(launch.name for launch in ex.plan.launches))

    for _ in range(2):
        ex.run()
        ex.synchronize()
        print(f"A = {a.tolist()}: A + B = {total.tolist()}, (A + B) - C = {difference.tolist()}")
        a += 10  # The next run sees it, with nothing set again.


if __name__ == "__main__":
    main()
