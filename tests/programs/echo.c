/* Rank 0 sends itself as many messages of 8 bytes as the argument says, and prints the seconds that one takes in the
 * quickest of 20 batches. With one process at work, both the time and the count of instructions are steady. */
#include <mpi.h>
#include <stdio.h>

#include "gate.h"

enum { BATCHES = 20 };

int main(int count, char **arguments) {
    int rank;
    long out = 0, in, per_batch = atol(arguments[1]) / BATCHES;
    double least = 1;
    MPI_Request request;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int batch = 0; rank == 0 && batch < BATCHES; batch++) {
        double start = MPI_Wtime();
        for (long i = 0; i < per_batch; i++) {
            MPI_Irecv(&in, 1, MPI_LONG, 0, 0, MPI_COMM_WORLD, &request);
            MPI_Send(&out, 1, MPI_LONG, 0, 0, MPI_COMM_WORLD);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
        double each = (MPI_Wtime() - start) / per_batch;
        if (each < least) least = each;
    }
    if (rank == 0) printf("%g\n", least);
    MPI_Ibarrier(MPI_COMM_WORLD, &request);
    for (int done; MPI_Test(&request, &done, MPI_STATUS_IGNORE), !done;) nap(10000);
    return MPI_Finalize();
}
