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


def step(variant: str) -> Work:
    """Forward and backward through `matrix` 212, or through the `plain` baseline."""
    images, labels = torch.rand(128, 1, 24, 24), torch.randint(10, (128,))
    if variant == "plain":
        network = plain.Network(10)
        return lambda: (network.zero_grad(), plain.spread_loss(network(images), labels, 0.2).backward())
    model = capsulate.create_model("matrix", (1, 24, 24), 10, variant=variant, iterations=(2, 1, 2))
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
