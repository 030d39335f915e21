/* A lone rank sends itself as many messages of 8 bytes as the argument says, and prints the seconds that one takes in
 * the quickest of 20 batches. It never waits for another process, so its time and its instructions are steady. */
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { BATCHES = 20 };

int main(int count, char **arguments) {
    long out = 0, in, per_batch = atol(arguments[1]) / BATCHES;
    double least = 1;
    MPI_Request request;
    MPI_Init(&count, &arguments);
    for (int batch = 0; batch < BATCHES; batch++) {
        double start = MPI_Wtime();
        for (long i = 0; i < per_batch; i++) {
            MPI_Irecv(&in, 1, MPI_LONG, 0, 0, MPI_COMM_WORLD, &request);
            MPI_Send(&out, 1, MPI_LONG, 0, 0, MPI_COMM_WORLD);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
        least = fmin(least, (MPI_Wtime() - start) / per_batch);
    }
    printf("%g\n", least);
    return MPI_Finalize();
}
