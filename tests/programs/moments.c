/* Stops at the awkward moments of an MPI job's life. At each, the last rank waits for that step of
 * the gate while the others go ahead, and every rank prints "rank N at moment M".
 *
 *   1  the others are in MPI_Init, at the launcher's barrier
 *   2  the others have begun their first messages to it, so their connections wait to be accepted
 *   3  the others are in a collective
 *   4  the others are in MPI_Finalize
 *   5  the others exit
 *
 * At its end the last rank prints "sum S", which is the number of ranks squared.
 */
#include <mpi.h>
#include <stdio.h>

#include "gate.h"

enum { WORDS = 1 << 15 };
static int rank, size;

static void moment(int number) {
    dprintf(1, "rank %d at moment %d\n", rank, number);
    while (rank == size - 1 && !gate_allows(number)) nap(5000);
}

int main(int argc, char **argv) {
    rank = atoi(getenv("CKPT_RANK")), size = atoi(argv[1]);
    moment(1);
    MPI_Init(&argc, &argv);

    static uint64_t words[WORDS];
    if (rank < size - 1) {
        MPI_Request request;
        for (int i = 0; i < WORDS; i++) words[i] = mix(i + rank);
        MPI_Isend(words, WORDS, MPI_UINT64_T, size - 1, 0, MPI_COMM_WORLD, &request);
        moment(2);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
        moment(2);
        for (int from = 0; from < rank; from++) {
            MPI_Recv(words, WORDS, MPI_UINT64_T, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            for (int i = 0; i < WORDS; i++)
                if (words[i] != mix(i + from)) return 3;
        }
    }

    int sum = 2 * rank + 1;
    moment(3);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    moment(4);
    MPI_Finalize();
    moment(5);
    if (rank == size - 1) printf("sum %d\n", sum);
    return sum != size * size;
}
