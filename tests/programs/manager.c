/* Uses what an MPI library gets from its process manager. The argument names the part:
 *
 *   hello     each rank prints its place in the job
 *   names     rank 0 publishes a name and the last rank looks it up, with the gate's step 1 between
 *   connect   the two halves of the job join through a port
 *   session   communicators are made from a session, with no MPI_Init
 *   window    each rank writes to the next one's memory
 *   spawn     rank 0 spawns a program that knows no MPI
 *   abort     the last rank aborts with code 42
 *   late      the last rank waits for the gate's step 1 before MPI_Init
 */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

#include "gate.h"

static int rank, size;

static int sum_of_ranks(MPI_Comm comm) {
    int sum;
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, comm);
    return sum;
}

static int attribute(int key) {
    int *value, found;
    MPI_Comm_get_attr(MPI_COMM_WORLD, key, &value, &found);
    return found ? *value : -1;
}

static void hello(void) {
    MPI_Comm node;
    int neighbours;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &neighbours);
    printf("rank %d of %d, %d on its node, program %d, universe %d, sum %d\n", rank, size, neighbours,
           attribute(MPI_APPNUM), attribute(MPI_UNIVERSE_SIZE), sum_of_ranks(MPI_COMM_WORLD));
}

static void look_up(const char *when) {
    char port[MPI_MAX_PORT_NAME];
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == size - 1) printf("%s: %s\n", when, MPI_Lookup_name("ocean", MPI_INFO_NULL, port) ? "not found" : port);
    MPI_Barrier(MPI_COMM_WORLD);
}

static void names(void) {
    look_up("before");
    if (rank == 0) MPI_Publish_name("ocean", MPI_INFO_NULL, "atlantic");
    look_up("published");
    while (!gate_allows(1)) nap(10000);
    look_up("later");
    if (rank == 0) MPI_Unpublish_name("ocean", MPI_INFO_NULL, "atlantic");
    look_up("withdrawn");
}

static void connect_halves(void) {
    char port[MPI_MAX_PORT_NAME] = "";
    int upper = rank >= size / 2;
    MPI_Comm half, both;
    MPI_Comm_split(MPI_COMM_WORLD, upper, 0, &half);
    if (rank == 0) MPI_Open_port(MPI_INFO_NULL, port);
    MPI_Bcast(port, sizeof port, MPI_CHAR, 0, MPI_COMM_WORLD);
    if ((upper ? MPI_Comm_connect : MPI_Comm_accept)(port, MPI_INFO_NULL, 0, half, &both)) MPI_Abort(MPI_COMM_WORLD, 3);
    printf("rank %d: the other half sums to %d\n", rank, sum_of_ranks(both));
    MPI_Comm_disconnect(&both);
}

static void window(void) {
    int *cell;
    MPI_Win all;
    if (MPI_Win_allocate(sizeof *cell, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &cell, &all)) MPI_Abort(MPI_COMM_WORLD, 3);
    MPI_Win_fence(0, all);
    MPI_Put(&rank, 1, MPI_INT, (rank + 1) % size, 0, 1, MPI_INT, all);
    MPI_Win_fence(0, all);
    printf("rank %d was written by %d\n", rank, *cell);
    MPI_Win_free(&all);
}

static void spawn(void) {
    MPI_Comm children;
    if (rank != 0) return;
    int error = MPI_Comm_spawn("true", MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &children, MPI_ERRCODES_IGNORE);
    puts(error ? "spawn failed" : "spawn succeeded");
}

static int session(void) {
#ifdef MPI_SESSION_NULL
    MPI_Session session;
    MPI_Group group;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    for (int turn = 0; turn < 2; turn++) {
        MPI_Comm comm;
        MPI_Comm_create_from_group(group, turn ? "second" : "first", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
        MPI_Comm_rank(comm, &rank);
        printf("rank %d, communicator %d, sum %d\n", rank, turn, sum_of_ranks(comm));
        MPI_Comm_free(&comm);
    }
    MPI_Group_free(&group);
    return MPI_Session_finalize(&session);
#else
    return 2;
#endif
}

static void be_late(void) {
    if (atoi(getenv("PMI_RANK")) != atoi(getenv("PMI_SIZE")) - 1) return;
    puts("waiting");
    while (!gate_allows(1)) nap(10000);
}

int main(int count, char **arguments) {
    const char *part = count > 1 ? arguments[1] : "hello";
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (!strcmp(part, "session")) return session();
    if (!strcmp(part, "late")) be_late();
    MPI_Init(NULL, NULL);
    setvbuf(stdout, NULL, _IOLBF, BUFSIZ);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (!strcmp(part, "names")) names();
    else if (!strcmp(part, "connect")) connect_halves();
    else if (!strcmp(part, "window")) window();
    else if (!strcmp(part, "spawn")) spawn();
    else if (!strcmp(part, "abort") && rank == size - 1) MPI_Abort(MPI_COMM_WORLD, 42);
    else hello();
    return MPI_Finalize();
}
