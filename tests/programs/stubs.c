/* A module for an interpreter. With STUBS it has an MPI_Bcast of its own, as serial builds of some libraries have.
 * Otherwise it uses the form for large counts if there seems to be one, as mpi4py does. */
#ifdef STUBS
__attribute__((noipa)) int MPI_Bcast(void *buffer, int count, int type, int root, int communicator) { return 42; }
int broadcast(void) { return MPI_Bcast(0, 0, 0, 0, 0) + 1; }
int broadcast_by_tail_call(void) { return MPI_Bcast(0, 0, 0, 0, 0); }
#else
#include <mpi.h>
__attribute__((weak)) int MPI_Bcast_c(void *, MPI_Count, MPI_Datatype, int, MPI_Comm);
int broadcast(void) {
    static char bytes[1 << 18];
    int rank;
    MPI_Init(0, 0);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    bytes[sizeof bytes - 1] = rank == 0 ? 44 : 0;
    if (MPI_Bcast_c) MPI_Bcast_c(bytes, sizeof bytes, MPI_BYTE, 0, MPI_COMM_WORLD);
    else MPI_Bcast(bytes, sizeof bytes, MPI_BYTE, 0, MPI_COMM_WORLD);
    MPI_Finalize();
    return bytes[sizeof bytes - 1];
}
#endif
