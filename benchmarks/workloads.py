"""The models and steps that are timed."""

import torch
from torch import nn

import analognn as ann
from analognn.experiment import build_model

FAST_CROSSBAR = ann.hardware.Crossbar(read_noise=0, ir_drop=0)
SHAPES = {"mlp": (1, 28, 28), "cnn": (3, 32, 32), "wide": (1024,), "resnet18": (3, 32, 32)}
BATCHES = {"mlp": 128, "cnn": 128, "wide": 512, "resnet18": 32}


def workload(name, device="cpu", batch=None):
    """A model, a batch and its labels; the same at each call."""
    torch.manual_seed(0)
    if name == "wide":
        model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))
    else:
        model = build_model(name, SHAPES[name])
    batch = batch or BATCHES[name]
    return (
        model.to(device),
        (2 * torch.rand(batch, *SHAPES[name]) - 1).to(device),
        torch.randint(10, (batch,)).to(device),
    )


def ours(hardware, optimizer, engine="static", own_code=False):
    def build(model, x):
        net = ann.record(model, x) if hardware is None else ann.convert(model, hardware, x)
        net.engine = engine
        if own_code:
            model.register_forward_hook(lambda *_: None)
        if isinstance(hardware, ann.hardware.Crossbar):
            ann.hardware.calibrate(net, [x[:16]])  # past the warm-up, so that the ranges are being learned
        return net, optimizer(net.parameters())

    return build


def digital(optimizer):
    return lambda model, x: (model, optimizer(model.parameters()))


def training_step(build, model, x, labels, check=False):
    net, optimizer = build(model, x)
    # A model that has learned its one batch has gradients so small that they are slow, so the labels keep changing.
    batches = [labels[torch.randperm(len(labels))] for _ in range(101)]

    backpropagate = getattr(net, "backpropagate", lambda *pair: nn.functional.cross_entropy(*pair).backward())

    def step():
        batches.append(batches.pop(0))
        optimizer.zero_grad()
        backpropagate(net(x), batches[0])
        optimizer.step()

    def checked():
        """A contender whose gradient never reached its first layer would look fast."""
        before = [p.detach().clone() for group in optimizer.param_groups for p in group["params"] if p.ndim > 1]
        step()
        after = [p for group in optimizer.param_groups for p in group["params"] if p.ndim > 1]
        if not before or any(map(torch.equal, before, after)):
            raise RuntimeError(f"A step of {type(net).__name__} leaves some of its weight matrices as they were.")
        return step

    return checked() if check else step
