"""Real processes in one gloo group on loopback. A test sends them all a function, and gets what each returns."""

import datetime
import faulthandler
import functools
import multiprocessing
import os
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MEMBERS = {1: [2], 2: [1, 3], 3: [0, 2, 3], 4: [0, 1, 2, 3]}
"""Of the group of each size."""
PATIENCE = 240
GROUPS = {}


def _serve(rank, size, port, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    faulthandler.enable()
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE)
    store = dist.TCPStore("127.0.0.1", port, timeout=timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    if size == 4:
        GROUPS.update({n: dist.new_group(members, timeout) for n, members in MEMBERS.items()})
    while True:
        function, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send((True, function(*arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


@functools.cache
def mesh(shape=(2, 2), names=("ring", "ulysses")):
    return DeviceMesh("cpu", torch.arange(4).view(shape), mesh_dim_names=names)


class Ranks:
    def __init__(self, size=4):
        self.size, self.processes = size, []

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.pipes, theirs = zip(*(context.Pipe() for _ in range(self.size)), strict=True)
        for rank, pipe in enumerate(theirs):
            self.processes.append(context.Process(target=_serve, args=(rank, self.size, self.store.port, pipe)))
            self.processes[-1].start()
            pipe.close()

    def __call__(self, function, *arguments, members=None, doomed=None):
        """Only the `doomed` rank may die."""
        if not self.processes:
            self._start()
        waiting = {self.pipes[rank]: rank for rank in members or range(self.size)}
        results = dict.fromkeys(waiting.values())
        for pipe in waiting:
            pipe.send((function, arguments))
        while waiting:
            ready = multiprocessing.connection.wait(waiting, PATIENCE)
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    passed, results[rank] = pipe.recv()
                except EOFError:
                    passed, results[rank] = rank == doomed, "died"
                if not passed:
                    self.stop()
                    pytest.fail(f"rank {rank}: {results[rank]}", pytrace=False)
            if not ready:
                self.stop()
                pytest.fail(f"ranks {list(waiting.values())} hang")
        return list(results.values())

    def stop(self):
        while self.processes:
            (process := self.processes.pop()).kill()
            process.join()
