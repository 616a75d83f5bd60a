"""Train on two torch.distributed processes that average gradients in a bucket, and check against one."""

import datetime
import os
import socket
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import tilewise as tw

WORLD_SIZE, STEPS, RATE = 2, 5, 0.1


def problem():
    """Return a model and batches, which are the same in every process."""
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 5, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(180, 7)
    model = torch.nn.Sequential(*layers).to(memory_format=torch.channels_last)
    return model, [(torch.randn(16, 3, 8, 8), torch.randint(7, (16,))) for _ in range(STEPS)]


def gradients(model, images, labels):
    return torch.autograd.grad(
        torch.nn.functional.cross_entropy(model(images), labels), [*model.parameters()]
    )


@torch.no_grad()
def descend(model, slopes):
    """Take one step of gradient descent, in place."""
    for parameter, slope in zip(model.parameters(), slopes, strict=True):
        tw.sum([parameter, slope], [1.0, -RATE], out=parameter)


def train(rank, folder):
    dist.init_process_group(
        "gloo",
        (folder / "rendezvous").as_uri(),
        datetime.timedelta(minutes=2),
        world_size=WORLD_SIZE,
        rank=rank,
    )
    model, batches = problem()
    bucket = tw.Bucket([parameter.detach() for parameter in model.parameters()])
    for images, labels in batches:
        # One launch gathers and scales all gradients, whatever their layouts, and one message sums them.
        bucket.pack(
            gradients(model, images[rank::WORLD_SIZE], labels[rank::WORLD_SIZE]), scale=1 / WORLD_SIZE
        )
        dist.all_reduce(bucket.buffer)
        descend(model, bucket.views())
    torch.save(model.state_dict(), folder / f"{rank}.pt")
    dist.destroy_process_group()


def main():
    model, batches = problem()
    for batch in batches:
        for parameter, slope in zip(model.parameters(), gradients(model, *batch), strict=True):
            parameter.detach().sub_(RATE * slope)

    os.environ["GLOO_SOCKET_IFNAME"] = next(
        name for _, name in socket.if_nameindex() if name.startswith("lo")
    )
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (Path(folder),), nprocs=WORLD_SIZE)
        for rank in range(WORLD_SIZE):
            torch.testing.assert_close(torch.load(Path(folder, f"{rank}.pt")), model.state_dict())
            print(f"rank {rank}: after {STEPS} steps the weights agree with those of a single process")


if __name__ == "__main__":
    main()
