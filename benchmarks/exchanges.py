"""How long the ranks take to agree that none wants to stop. Launch it with torchrun."""

import functools
import time

import torch
import torch.distributed as dist
from measuring import interleaved, report, spread

import fnhooks as fh


def timed(exchange, count=100):
    dist.barrier()
    began = time.perf_counter()
    for _ in range(count):
        exchange()
    return (time.perf_counter() - began) / count


def main():
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    size, flag = dist.get_world_size(), torch.zeros(1)
    ways = {
        "ours": lambda: fh.gather(None),
        "all_reduce": lambda: dist.all_reduce(flag),
        "all_to_all": functools.partial(dist.all_to_all_single, *torch.zeros(2, size)),
    }
    with fh.running(fh.State()):
        times = interleaved({name: functools.partial(timed, way) for name, way in ways.items()}, 9)
    if dist.get_rank() == 0:
        print(f"| agreeing not to stop, on {size} ranks | {spread(times['ours'], 1e6)} µs |")
        for name in list(ways)[1:]:
            report(f"the same / gloo's `{name}` of a flag", times["ours"], times[name])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
