"""Times short pieces of work on request, with whichever Capsulate is on the path. It uses only public names.

Each line of input is JSON: [name of a function here, its arguments, threads, seconds]. The answer is a median time.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import cache

import plain
import torch

import capsulate

Work = Callable[[], object]


def step(variant: str, batch: int = 128, side: int = 24, classes: int = 10) -> Work:
    """Forward and backward through `matrix` 212, or through the `plain` baseline."""
    images, labels = torch.rand(batch, 1, side, side), torch.randint(classes, (batch,))
    if variant == "plain":
        network = plain.Network(classes)
        return lambda: (network.zero_grad(), plain.spread_loss(network(images), labels, 0.2).backward())
    model = capsulate.create_model("matrix", (1, side, side), classes, variant=variant, iterations=(2, 1, 2))
    return lambda: (model.zero_grad(), model.loss(images, labels).backward())


def prediction(run: str, image: str) -> Work:
    classifier = capsulate.load(run)
    return lambda: classifier.predict(image)


def vector(name: str, batch: int, trains: bool, backend: str) -> Work:
    model, images, labels = _vector_model(name), torch.rand(batch, 1, 28, 28), torch.randint(10, (batch,))

    def work() -> None:
        with capsulate.use_backend(backend), torch.set_grad_enabled(trains):  # type: ignore[arg-type]
            if model.train(trains).training:
                model.zero_grad()
                model.loss(images, labels).backward()
            else:
                model(images)

    return work


def vector_step(name: str, batch: int, channels: int, side: int, in_bfloat16: bool) -> Work:
    model = capsulate.create_model(name, (channels, side, side), 10)
    images, labels = torch.rand(batch, channels, side, side), torch.randint(10, (batch,))

    def work() -> None:
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=in_bfloat16):
            loss = model.loss(images, labels)
        loss.backward()

    return work


def products() -> Work:
    """What a second thread can bring on this machine at best."""
    matrix = torch.rand(1024, 1024)
    return lambda: matrix @ matrix


@cache
def _vector_model(name: str) -> capsulate.Model:
    return capsulate.create_model(name, (1, 28, 28), 10)


@cache
def _prepared(name: str, *arguments: object) -> Work:
    torch.manual_seed(0)
    work: Work = globals()[name](*arguments)
    work()
    return work


if __name__ == "__main__":
    for line in sys.stdin:
        name, arguments, threads, seconds = json.loads(line)
        torch.set_num_threads(threads)
        work, times = _prepared(name, *arguments), [0.0]
        while sum(times) < seconds:
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        print(statistics.median(times[1:]), flush=True)
