"""Python imports this as it starts. It sets the simulated GPUs up once a process uses CUDA, and no sooner."""

import importlib.util
import sys
from importlib.machinery import SourceFileLoader

visible_gpus = 1  # A test may reveal the second.


def prepare(cuda):
    initialise = cuda.torch._C._cuda_init

    def install_and_initialise():
        importlib.import_module("tests.simulated_gpu.installation")
        initialise()

    cuda.torch._C._cuda_init = install_and_initialise
    cuda.device_count = lambda: visible_gpus


class Hook(SourceFileLoader):
    """Calls `prepare` as soon as `torch.cuda` has been imported."""

    @classmethod
    def find_spec(cls, name, path, target=None):
        if name == "torch.cuda":
            sys.meta_path.remove(cls)
            spec = importlib.util.find_spec(name)
            spec.loader = cls(name, spec.origin)
            return spec

    def exec_module(self, module):
        super().exec_module(module)
        prepare(module)


sys.meta_path.insert(0, Hook)
