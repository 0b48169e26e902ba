"""What a curious server learns of its devices' images, by default and in the clear.

    python examples/leak.py [OUT.png] [IMAGES]    # by default leak.png, and 8 images a device

Three real devices train one round with a real `fl-server`, which keeps a copy of every message.
The attack has those messages, and the server's ledger and blobs.

In a first linear layer, the change of a unit's weights over that of its bias is a weighted mean of
the images that made it fire. A unit that only one image made fire gives that image away.

The attack reads the protocol with Fedkeel's internals.
"""

import logging
import math
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np
import structlog
from PIL import Image

import fedkeel
import fl_client
from fedkeel.aggregators.base import unflattened
from fedkeel.privacy.opening import OpenedSum, Opening
from fedkeel.protocol import wire
from fedkeel.protocol.tasks import Kind, Result
from fedkeel.tensors.blobs import Blobs
from fedkeel.v1 import federation_pb2 as pb
from fl_server.storage.ledger import Ledger
from fl_server.store import store_of

DEVICES, IMAGES, CLASSES, SIDE, UNITS = ("north", "south", "east"), 8, 10, 28, 256
# Under FedAvg the model moves by the opened sum, so the attack can check its copy of that.
SETTINGS = 'rounds = 1\nmodel.name = "app"\nmethod.rule = "fedavg"\nround.clients = 3\n'
MOST_DRAWN = 24
RECOVERED = 0.99  # The correlation from which a guess counts as the image itself.
WEIGHT, BIAS, CHANGES = "0.weight", "0.bias", "training/changes"


# The federation.


class Recorder(grpc.aio.ServerInterceptor):
    """Writes each message that the server receives or sends to a file of its own."""

    def __init__(self, folder):
        self.folder, self.count = folder, 0

    def keep(self, message):
        self.count += 1
        name = f"{self.count:06}.{type(message).__name__}"
        (self.folder / name).write_bytes(message.SerializeToString())
        return message

    async def intercept_service(self, continuation, details):
        handler = await continuation(details)
        return handler and handler._replace(
            request_deserializer=lambda data: self.keep(handler.request_deserializer(data)),
            response_serializer=lambda message: handler.response_serializer(self.keep(message)),
        )


def serve(messages, *flags):
    """Runs `fl-server`, with nothing added but the recorder."""
    from fl_server.cli import app

    server, recorder = grpc.aio.server, Recorder(Path(messages))
    grpc.aio.server = lambda interceptors=(), **options: server(
        interceptors=[recorder, *interceptors], **options
    )
    app(flags)


def device(name, images, labels, address, folder, in_the_clear):
    import torch
    from torch import nn

    samples = torch.utils.data.TensorDataset(torch.tensor(images).float(), torch.tensor(labels))
    app = fedkeel.App(
        model=lambda setup: nn.Sequential(
            nn.Linear(SIDE * SIDE, UNITS), nn.ReLU(), nn.Linear(UNITS, CLASSES)
        ),
        data=lambda path, setup: samples,
    )
    place = {"server": address, "data": folder / "no-files", "state": folder / name}
    fl_client.run(**place, name=name, app=app, device="cpu", allow_clear=in_the_clear)


def federate(folder, images, labels, in_the_clear):
    for name in ("messages", "no-files"):
        (folder / name).mkdir(parents=True)
    (folder / "run.toml").write_text(SETTINGS + "privacy.masking = false" * in_the_clear)
    flags = "--config", folder / "run.toml", "--state", folder / "server", "--listen=127.0.0.1:0"
    with (folder / "log").open("w") as log:
        command = [sys.executable, __file__, "serve", folder / "messages", *flags]
        server = subprocess.Popen(command, stderr=log)
    try:
        while not (found := re.search(r"listening address=(\S+) ", (folder / "log").read_text())):
            assert server.poll() is None, (folder / "log").read_text()
            time.sleep(0.1)
        with ThreadPoolExecutor(len(DEVICES)) as threads:
            shares = zip(DEVICES, images, labels, strict=True)
            runs = [threads.submit(device, *own, found[1], folder, in_the_clear) for own in shares]
        for run in runs:
            run.result()
        server.wait()
    finally:
        server.kill()


# What the server knows.


def read_messages(folder):
    """Returns each task that a device answered: its name, the task, and the tensors."""
    tasks, offers, data = {}, {}, {}
    for path in sorted(folder.iterdir()):
        message = getattr(pb, path.suffix[1:])()
        message.ParseFromString(path.read_bytes())
        match message:
            case pb.PollResponse() | pb.SubmitResponse():
                if task := wire.read_poll_answer(getattr(message, "next", message)).task:
                    tasks[task.id] = task
            case pb.SubmitRequest():
                offers[message.offer.task], data[message.offer.task] = message.offer, message.data
            case pb.UploadRequest():  # This model is small enough to go in one message.
                raise AssertionError("an upload came in chunks, which this attack does not read")
    return [
        (offer.caller.client, tasks[key], wire.read_layout(offer.bundle).view(data[key]))
        for key, offer in offers.items()
    ]


def without_known_masks(answers, shapes):
    """Returns each masked update, less every mask whose seed the revealed shares give."""

    def of(kind):
        return {
            task.masking.place: (name, task.masking, sent)
            for name, task, sent in answers
            if task.kind == kind and Kind.TRAINING in task.masking.kinds
        }

    values, revealing = of(Kind.VALUES), of(Kind.REVEAL)
    if not values:
        return {}
    _, masking, _ = values[1]
    keys = {peer.place: peer.keys for peer in masking.peers}
    shares = {place: Result(sent).reply for place, (_, _, sent) in revealing.items()}
    # With no dropout, the shares give one seed for each device, in the order of their places.
    seeds = Opening(masking.sum, masking.size, keys, [*values], shares).seeds()
    updates = {}
    for place, seed in zip(keys, seeds, strict=True):
        name, _, sent = values[place]
        flat = np.concatenate([*OpenedSum(masking.sum, [seed], [sent]).slices(CHANGES)])
        updates[name] = unflattened(flat, shapes)
    return updates


def first_layers(bundles):
    """Yields the first layer's weights and biases, from any bundle that has them in any form."""
    for tensors in bundles:
        for name in tensors:
            if name.endswith(WEIGHT):
                yield tensors[name], tensors[name.removesuffix(WEIGHT) + BIAS]


def guesses(layers):
    """Returns one picture for each unit of each layer."""
    pictures = [np.zeros((1, SIDE * SIDE))]
    for weights, biases in layers:
        pictures += [weights[biases != 0] / biases[biases != 0, None].astype(float)]
    return np.concatenate(pictures)


def attack(folder):
    """Returns the guesses from each device's own uploads, and those from the round's sum."""
    answers, blobs = read_messages(folder / "messages"), Blobs(folder / "server" / "blobs")
    with Ledger.reading(store_of(folder / "server")) as ledger:
        shapes = {name: entry.spec.shape for name, entry in ledger.manifest().entries.items()}
        last = ledger.version(1).weights
    unmasked = without_known_masks(answers, shapes)
    first = next(sent for _, task, sent in answers if task.kind == Kind.INITIAL)
    change = {name: blobs.open(last)[name] - first[name] for name in (WEIGHT, BIAS)}
    if unmasked:  # Only the masks that devices share in pairs are left, if these cancel in the sum.
        total = sum(update[WEIGHT] for update in unmasked.values())
        assert correlations(total.reshape(1, -1), change[WEIGHT].reshape(1, -1)) > 0.999
    # The new model follows from the sum, which is attacked by itself.
    stored = [blobs.open(path.name) for path in blobs.folder.glob("[!.]*") if path.name != last]
    alone = []
    for name in DEVICES:
        uploads = [sent for client, _, sent in answers if client == name]
        alone += [guesses(first_layers([*uploads, unmasked.get(name, {}), *stored]))]
    return alone, guesses(first_layers([change]))


# How well it did.


def correlations(rows, others):
    a, b = (own - own.mean(1, keepdims=True) for own in (rows, others))
    lengths = np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
    return a @ b.T / np.where(lengths > 0, lengths, math.inf)


class Outcome(NamedTuple):
    pictures: np.ndarray  # For each true image, the guess that is most like it.
    likeness: np.ndarray

    @classmethod
    def of(cls, images, guesses_by_device):
        """The truth picks among the guesses, which can only flatter the attack."""
        pictures, likeness = [], []
        for own, guessed in zip(images, guesses_by_device, strict=True):
            found = correlations(own, guessed)
            pictures += [guessed[found.argmax(1)]]
            likeness += [found.max(1)]
        return cls(np.concatenate(pictures), np.concatenate(likeness))

    @property
    def recovered(self):
        return int(np.sum(self.likeness >= RECOVERED))


def draw(rows, out):
    def tile(picture):
        scaled = (picture - picture.min()) / (np.ptp(picture) or 1)
        return np.pad(scaled.reshape(SIDE, SIDE), 1, constant_values=1)

    sheet = np.vstack([np.hstack([*map(tile, row[:MOST_DRAWN])]) for row in rows])
    Image.fromarray(np.uint8(255 * sheet.repeat(2, 0).repeat(2, 1))).save(out)


def main(out, count=IMAGES):
    """Returns the outcome of each attack, by its title."""
    from fl_lab.local.demo import sample_splits

    by_class = sample_splits()["train"]
    numbers = np.arange(len(DEVICES) * count).reshape(len(DEVICES), count)
    labels = numbers % CLASSES

    def pictures(at):
        pixels = np.array([by_class[n % CLASSES][at + n // CLASSES] for n in numbers.flat])
        return pixels.reshape(*numbers.shape, -1) / 127.5 - 1

    images, strangers = pictures(0), pictures(numbers.size // CLASSES + 1)
    with tempfile.TemporaryDirectory() as scratch:
        federate(default := Path(scratch, "default"), images, labels, in_the_clear=False)
        federate(clear := Path(scratch, "clear"), images, labels, in_the_clear=True)
        (masked, summed), (bare, _) = attack(default), attack(clear)
    outcomes = {
        "One device's upload, in the clear": Outcome.of(images, bare),
        "One device's upload, by default": Outcome.of(images, masked),
        "The sum of all three, by default": Outcome.of(images, [summed] * len(DEVICES)),
    }
    chance = Outcome.of(strangers, [summed] * len(DEVICES))
    draw([np.concatenate(images), *(outcome.pictures for outcome in outcomes.values())], out)
    print(f"{out} has the true images, and below them a row for each of the first three attacks.")
    for title, found in (outcomes | {"The sum, against images that nobody held": chance}).items():
        print(
            f"{title}: {found.recovered} of {numbers.size} images recovered; correlation "
            f"{np.median(found.likeness):.2f} in the median, and {found.likeness.max():.2f} at most"
        )
    print(
        "Masking hides each device's update, and so who holds an image. It does not hide what the\n"
        "sum itself gives away, which is much if it has few samples. privacy.level bounds that."
    )
    return outcomes


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve(*sys.argv[2:])
    else:
        structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
        main(Path(sys.argv[1] if len(sys.argv) > 1 else "leak.png"), *map(int, sys.argv[2:]))
