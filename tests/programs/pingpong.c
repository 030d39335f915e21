/* Prints, for two ranks, the seconds of a small round trip, of a 4 MiB one, and of a stretch of
 * computing between reductions. With "large-only" it prints only the second, from the quickest of 20 batches.
 * With another argument it only starts and ends. */
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>

#include "gate.h"

static char message[4 << 20];

static double round_trip(int rank, int bytes, int times) {
    double start = 0;
    for (int i = -times / 10; i < times; i++) {
        if (i == 0) start = MPI_Wtime();
        if (rank == 0) MPI_Send(message, bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        MPI_Recv(message, bytes, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1) MPI_Send(message, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
    }
    return (MPI_Wtime() - start) / times;
}

int main(int count, char **arguments) {
    int rank;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (count == 1) {
        double small = round_trip(rank, 8, 20000), large = round_trip(rank, sizeof message, 150), start = MPI_Wtime();
        uint64_t word = rank;
        for (int step = 0; step < 200; step++) {
            for (int i = 0; i < 1000000; i++) word = mix(word);
            MPI_Allreduce(MPI_IN_PLACE, &word, 1, MPI_UINT64_T, MPI_BXOR, MPI_COMM_WORLD);
        }
        if (rank == 0) printf("%g %g %g\n", small, large, MPI_Wtime() - start);
    } else if (strcmp(arguments[1], "large-only") == 0) {
        double least = 1;
        for (int batch = 0; batch < 20; batch++) least = fmin(least, round_trip(rank, sizeof message, 10));
        if (rank == 0) printf("%g\n", least);
    }
    MPI_Finalize();
}
