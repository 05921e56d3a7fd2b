"""Batch inference with Ray Data: each actor has one GPU, and one executor that it keeps.

    python graphs/ray_batch.py                                  # a small model, checked against eager torch
    python graphs/ray_batch.py model.tx rows/ results/          # your own, from Parquet to Parquet
    python graphs/ray_batch.py model.tx rows/ results/ --address auto --actors 16

The program needs a dynamic first dimension, and the rows a column for each of its inputs. Where the
cluster has no GPU, the actors run the interpreter.
"""

import argparse
import contextlib
import importlib.util
import os
import site
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import tritonexec as tx


class Predictor:
    """Ray makes one in each actor, where the actor's GPU is the only one visible."""

    def __init__(self, saved, device):
        import ray

        with tempfile.NamedTemporaryFile(suffix=".tx") as file:
            file.write(ray.get(saved))
            file.flush()
            self.ex = tx.load(file.name, device)
        self.inputs = list(self.ex.get_input_info()[0])
        self.outputs = list(self.ex.get_output_info()[0])

    def __call__(self, batch):
        """The batch's other columns, with one more for each output."""
        for name in self.inputs:
            self.ex.set_input(name, np.stack(batch.pop(name)))
        self.ex.run()
        self.ex.synchronize()
        # The next run overwrites the executor's outputs, so Ray gets copies.
        return batch | {name: self.ex.get_output(name).to("cpu", copy=True).numpy() for name in self.outputs}


def predict(path, source, target, actors=None, batch_size=64):
    """From Parquet to Parquet. The program at `path` travels through Ray, so only this machine needs it."""
    import ray.data

    gpus = int(ray.cluster_resources().get("GPU", 0))
    ray.data.read_parquet(source).map_batches(
        Predictor,
        fn_constructor_args=(ray.put(Path(path).read_bytes()), "cuda" if gpus else "cpu"),
        compute=ray.data.ActorPoolStrategy(size=actors or gpus or 1),
        batch_size=batch_size,
        num_gpus=1 if gpus else 0,
    ).write_parquet(target)


@contextlib.contextmanager
def private_ray(folder, actors):
    """A Ray of this machine alone, which listens on loopback and contacts nobody."""
    # Even with usage statistics off, Ray asks the clouds' metadata servers where it runs, unless its home
    # folder has a cluster file. So it gets a home of its own, with the packages and caches of the real one.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.update(HOME=str(folder), RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    cpus = max(len(os.sched_getaffinity(0)), (actors or 1) + 1)
    ray.init(address="local", include_dashboard=False, num_cpus=cpus)
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def cluster(address):
    import ray

    with ray.init(address=address):
        yield


def demonstrate(folder, actors):
    import pyarrow.parquet

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 4)).eval()
    features = torch.randn(150, 16)
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    shapes = ({0: torch.export.Dim("batch", max=64)},)
    program = tx.build(model, (features[:64],), target=f"sm_{major}{minor}", dynamic_shapes=shapes)
    program.save(folder / "model.tx")

    (source,), (result,) = program.inputs, program.outputs
    table = pyarrow.table({"id": range(len(features)), source.name: features.tolist()})
    pyarrow.parquet.write_table(table, folder / "rows.parquet")
    predict(folder / "model.tx", str(folder / "rows.parquet"), str(folder / "results"), actors)

    rows = pyarrow.parquet.read_table(folder / "results").sort_by("id")
    results = torch.tensor(np.stack(rows[result.name].to_pylist()), dtype=torch.float32)
    expected = model(features).detach()
    torch.testing.assert_close(results, expected)
    print(f"{len(rows)} rows agree with eager torch to {(results - expected).abs().max():.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("paths", nargs="*", help="a saved program, Parquet to read, and a folder to write")
    parser.add_argument("--address", help="a running cluster; the default is a private Ray on this machine")
    parser.add_argument("--actors", type=int, help="the default is one for each GPU")
    parser.add_argument("--batch-size", type=int, default=64)
    arguments = parser.parse_args()
    if len(arguments.paths) not in (0, 3):
        parser.error("give a saved program, an input and an output, or none of them")
    if importlib.util.find_spec("ray") is None:
        sys.exit("this script needs Ray: pip install 'ray[data]'")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with cluster(arguments.address) if arguments.address else private_ray(folder, arguments.actors):
            if arguments.paths:
                predict(*arguments.paths, arguments.actors, arguments.batch_size)
            else:
                demonstrate(folder, arguments.actors)


if __name__ == "__main__":
    main()
