"""What generating a token asks of the driver."""

import torch

import tritonexec as tx
from tests.generation.models import make, prompts


def test_a_token_is_one_graph_launch_which_is_queued_before_the_host_waits(gpu, unchecked, monkeypatch):
    model, inputs = make("llama", num_hidden_layers=1), prompts(5, 2)
    generator = tx.TextGenerator(model, 30, 2, gpu.device)
    assert generator.generate(**inputs, max_new_tokens=3).equal(model.generate(**inputs, max_new_tokens=3))

    def wait(event, wait=torch.cuda.Event.synchronize):
        launches_at_waits.append(gpu.counts["cuGraphLaunch"])
        wait(event)

    launches_at_waits = []
    monkeypatch.setattr(torch.cuda.Event, "synchronize", wait)

    def calls(count):
        gpu.counts.clear()
        launches_at_waits.clear()
        generator.generate(**inputs, max_new_tokens=count, do_sample=True, top_p=0.9)
        return gpu.counts.copy()

    few, many = calls(4), calls(9)
    assert many["cuGraphLaunch"] == 9 and launches_at_waits == [3, 4, 5, 6, 7, 8, 9, 9, 9]
    assert not [
        name for name in many - few if "Synchronize" in name or "Instantiate" in name or "Launch" in name[:8]
    ]
    assert many["cuGraphExecKernelNodeSetParams"] < few["cuGraphExecKernelNodeSetParams"] + 30
