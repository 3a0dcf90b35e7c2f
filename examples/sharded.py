"""Train a network on crossbars with its parameters sharded over several processes (FSDP2), then save and load it.

torchrun --nproc-per-node 2 examples/sharded.py

It uses the digits, and runs on CPUs if there is no GPU. See docs/workflows.md.
"""

import argparse
import os

import torch
import torch.distributed.checkpoint as checkpoint
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard

import analognn as ann


def build(example):
    torch.manual_seed(0)  # every rank starts from the same weights
    blocks = [nn.Sequential(nn.Linear(inputs, 128), nn.GELU()) for inputs in (64, 128, 128)]
    model = nn.Sequential(nn.Flatten(), *blocks, nn.Linear(128, 10)).to(example.device)
    net = ann.convert(model, ann.hardware.Crossbar(), example)
    for module in *blocks, net:  # convert first, then shard each block, and the network last
        fully_shard(module)
    return net


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--out", default="runs/sharded", help="the checkpoint's folder")
    options = parser.parse_args(arguments)
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    rank, ranks, data = distributed.get_rank(), distributed.get_world_size(), ann.experiment.load_data("digits")

    net = build(example := data.example.to(device))
    optimizer = torch.optim.Adam(net.parameters(), 0.003)
    for epoch in range(options.epochs):
        torch.manual_seed(epoch)  # the same batches on every rank, of which each takes its part
        for images, labels in data.train.batches(shuffle=True):
            optimizer.zero_grad()
            scores = net(images[rank::ranks].to(device))
            nn.functional.cross_entropy(scores, labels[rank::ranks].to(device)).backward()
            optimizer.step()

    ann.hardware.drift(net, 86_400)  # the checkpoint holds the chip's age too
    checkpoint.save(get_model_state_dict(net), checkpoint_id=options.out)
    again = build(example)
    checkpoint.load(state := get_model_state_dict(again), checkpoint_id=options.out)
    set_model_state_dict(again, state)
    with ann.noise_key(1):  # the same noise for both
        trained, loaded = (ann.experiment.evaluate(one, data.test) for one in (net, again))
    if rank == 0:
        print(f"Accuracy after a day on the chip: {trained:.1%}. From the checkpoint: {loaded:.1%}.")
    return trained, loaded


if __name__ == "__main__":
    distributed.init_process_group()
    main()
    distributed.destroy_process_group()
