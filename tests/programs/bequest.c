/* Every rank but 0 sends rank 0 its number, and then ten times that. Rank 0 takes the first from any source, and the
 * last rank dies. Once the gate allows step 1, rank 0 takes the rest, prints the sum, and all leave at once. */
#include <signal.h>

#include "rounds.h"

int main(void) {
    join_job(MPI_THREAD_SINGLE);
    int sum = 0, number;
    if (rank > 0) {
        for (int tag = 0; tag < 2; tag++) MPI_Send(&(int){rank * (1 + 9 * tag)}, 1, MPI_INT, 0, tag, MPI_COMM_WORLD);
    }
    for (int i = 1; rank == 0 && i < size; i++) {
        MPI_Recv(&number, 1, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        sum += number;
    }
    sum_of_ranks(0);
    if (rank == size - 1) raise(SIGKILL);
    while (!gate_allows(1)) nap(1000);
    for (int from = 1; rank == 0 && from < size; from++) {
        MPI_Recv(&number, 1, MPI_INT, from, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        sum += number;
    }
    if (rank == 0) printf("sum %d\n", sum);
    return 0;
}
