"""Runs LLVM in child processes while this one writes the next kernels. Threads would not help, as LLVM holds a lock.

The children are optional. This process compiles whatever they have not finished when the writing ends, and whatever
they fail on.
"""

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Iterable

from tilewright.backends.cpu.llvm import machine
from tilewright.target import host

_MAX_WORKERS = 2
"""LLVM takes about as long over a kernel as we do, so more would stand idle."""
_MODULES_PER_WORKER = 6


def compile_modules(texts: Iterable[str], count: int, triple: str, threads: int) -> list[bytes]:
    """Compile `count` modules to object files. `texts` may be a slow generator, and compiling starts as it yields."""
    sources: list[str] = []
    objects: dict[int, bytes] = {}
    taken_back: set[int] = set()
    waiting: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def feed(child: subprocess.Popen[bytes], sent: queue.SimpleQueue[int | None]) -> None:
        assert child.stdin
        with contextlib.suppress(OSError):
            while (number := waiting.get()) is not None:
                if number not in taken_back:
                    sent.put(number)
                    machine.send(child.stdin, json.dumps([sources[number], triple]).encode())
        sent.put(None)

    def collect(child: subprocess.Popen[bytes], sent: queue.SimpleQueue[int | None]) -> None:
        assert child.stdout
        with contextlib.suppress(OSError, EOFError):
            while (number := sent.get()) is not None:
                objects[number] = machine.receive(child.stdout)

    children = _start(_worker_count(count, threads))
    # A thread waits for milliseconds to run. So one keeps a child's pipe full, and does not wait for its answers.
    pipes = [(child, queue.SimpleQueue[int | None]()) for child in children]
    helpers = [threading.Thread(target=task, args=pipe, daemon=True) for pipe in pipes for task in (feed, collect)]
    try:
        for helper in helpers:
            helper.start()
        for text in texts:
            sources.append(text)
            waiting.put(len(sources) - 1)
        for number in reversed(range(len(sources))):  # From the far end, until we meet the children.
            if number not in objects:
                taken_back.add(number)
                objects[number] = machine.compile_module(sources[number], triple)
    finally:
        for child in children:
            waiting.put(None)
            child.kill()
        for helper in helpers:
            if helper.is_alive():
                helper.join()
        for child in children:
            with contextlib.suppress(OSError), child:
                pass
    return [objects[number] for number in range(len(sources))]


def _worker_count(modules: int, threads: int) -> int:
    """A child needs a spare core, and enough modules to repay the cost of starting it."""
    spare_cores = min(threads, host.default_threads()) - 1
    return min(spare_cores, modules // _MODULES_PER_WORKER, _MAX_WORKERS)


def _start(count: int) -> list[subprocess.Popen[bytes]]:
    """Start up to `count` child processes. Fewer, or none, start where that is not possible."""
    children = []
    if os.path.basename(sys.executable or "").startswith("python"):  # A host that embeds Python must not be rerun.
        command = [sys.executable, "-P", "-S", machine.__file__]
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
        pipe = subprocess.PIPE
        null = subprocess.DEVNULL
        with contextlib.suppress(OSError):
            for _ in range(count):
                children.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=null, env=env))
    return children
