"""The models and steps that are timed."""

import functools

import torch
from torch import nn

import analognn as ann
from analognn.experiment import build_model, load_data
from analognn.hardware.crossbar.input_range import WARM_UP_STEPS

FAST_CROSSBAR = ann.hardware.Crossbar(read_noise=0, ir_drop=0)
SHAPES = {"mlp": (1, 28, 28), "cnn": (3, 32, 32), "wide": (1024,), "resnet18": (3, 32, 32)}
BATCHES = {"mlp": 128, "cnn": 128, "wide": 512, "resnet18": 32}


def images(shape, batch, data_dir):
    """Real ones: MNIST or CIFAR-10 from `data_dir`, or without it the digits that come with the package, enlarged."""
    name = "digits" if data_dir is None else "mnist" if shape[0] == 1 else "cifar10"
    x = _data(name, data_dir).train[:batch][0]
    return x if x.shape[1:] == shape else nn.functional.interpolate(x, shape[1:]).repeat(1, shape[0], 1, 1)


_data = functools.cache(load_data)


def workload(name, device="cpu", batch=None, data_dir=None):
    """A model, a batch and its labels; the same at each call."""
    torch.manual_seed(0)
    batch = batch or BATCHES[name]
    if name == "wide":
        model, x = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)), torch.randn(batch, 1024)
    else:
        model, x = build_model(name, SHAPES[name]), images(SHAPES[name], batch, data_dir)
    return model.to(device), x.to(device), torch.randint(10, (batch,)).to(device)


def gpt2(blocks, device="cpu", **sizes):
    """Random weights take as long as trained ones. With 6 blocks, it has the shape of distilgpt2."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(n_layer=blocks, **sizes)).to(device).eval()


def ours(hardware, optimizer, engine="static", own_code=False):
    def build(model, x):
        net = ann.record(model, x) if hardware is None else ann.convert(model, hardware, x)
        net.engine = engine
        if own_code:
            model.register_forward_hook(lambda *_: None)
        return net, optimizer(net.parameters())

    return build


def warmed_up(step, hardware):
    """A crossbar finds its input ranges in its first 100 steps, and learns them from then on, which costs more."""
    for _ in range(WARM_UP_STEPS + 5 if isinstance(hardware, ann.hardware.Crossbar) else 3):
        step()
    return step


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
