"""Sums squares in a pool that mpi4py spawns. It prints "step N done" as the gate allows, and then the sum."""

import os

from mpi4py.futures import MPIPoolExecutor


def square(number):
    return number * number


if __name__ == "__main__":
    total = 0
    step = 1
    with MPIPoolExecutor(2) as pool:
        while step <= 4:
            squares = sum(pool.map(square, range(20 * step)))
            if step <= int(os.readlink("gate")):
                total += squares
                print(f"step {step} done", flush=True)
                step += 1
    print("checksum", total)
