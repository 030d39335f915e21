"""Heat on a ring of strips, with mpi4py and NumPy. It prints as steps.c does, and obeys the same gate."""

import hashlib
import os
import time

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
above, below = (world.rank - 1) % world.size, (world.rank + 1) % world.size


def say(text):
    if world.rank == 0:
        print(text, flush=True)


def gate_allows(step):
    return not os.path.islink("gate") or step <= int(os.readlink("gate"))


def exchange_edges(strip):
    world.Sendrecv(strip[1], above, recvbuf=strip[-1], source=below)
    world.Sendrecv(strip[-2], below, recvbuf=strip[0], source=above)


strip = np.random.default_rng(world.rank).random((18, 8192))
say("start")
for step in range(1, 7):
    exchange_edges(strip)
    while not world.bcast(gate_allows(step)):
        time.sleep(0.02)
        exchange_edges(strip)
    inner = strip[1:-1]
    strip[1:-1] = (strip[:-2] + strip[2:] + np.roll(inner, 1, axis=1) + np.roll(inner, -1, axis=1)) / 4
    say(f"step {step} done")

strips = world.allgather(strip[1:-1])
say(f"checksum {hashlib.sha256(np.vstack(strips).tobytes()).hexdigest()} of {world.size} ranks")
