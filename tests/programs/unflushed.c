/* Prints without flushing, as most programs do, and aborts once the gate lets it take step 1. */
#include <mpi.h>
#include <stdio.h>

#include "gate.h"

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    printf("first\n");
    while (!gate_allows(1)) nap(10000);
    printf("last\n");
    abort();
}
