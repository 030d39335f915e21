/* Rank 0 sends rank 1 a large message, frees the request, and prints "finalizing". Rank 1 takes the message once the
 * gate allows step 1, and prints its last byte. */
#include "rounds.h"

static char message[32 << 20];

int main(void) {
    join_job(MPI_THREAD_SINGLE);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        MPI_Request request;
        message[sizeof message - 1] = 42;
        MPI_Isend(message, sizeof message, MPI_CHAR, 1, 0, MPI_COMM_WORLD, &request);
        MPI_Request_free(&request);
        printf("finalizing\n");
    } else {
        while (!gate_allows(1)) nap(1000);
        MPI_Recv(message, sizeof message, MPI_CHAR, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        printf("last byte %d\n", message[sizeof message - 1]);
    }
    MPI_Finalize();
}
