/* Makes one large call of each of MPI's primitives, with 256 KiB for each rank. The scan is on a communicator of its
 * own. Then, with "threads", one thread broadcasts while another reduces, each between two ranks only.
 * With "connect HOST", rank 0 first sends bytes of its own to that host's ssh port. */
#include <netdb.h>
#include <pthread.h>
#include <string.h>

#include "rounds.h"

#define WORD MPI_UINT64_T
enum { WORDS = 1 << 15, MAX_RANKS = 4 };
static uint64_t out[WORDS * MAX_RANKS], in[WORDS * MAX_RANKS];
static MPI_Comm pair;

static void each_primitive(void) {
    MPI_Comm world = MPI_COMM_WORLD, copy, ring;
    MPI_Request request;
    MPI_Win window;
    int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    MPI_Comm_dup(world, &copy);
    MPI_Cart_create(world, 1, &size, (int[]){1}, 0, &ring);
    fill(out, WORDS, rank);
    MPI_Sendrecv(out, WORDS, WORD, next, 0, in, WORDS, WORD, previous, 0, world, MPI_STATUS_IGNORE);
    check("a message", in, WORDS, previous);
    MPI_Barrier(world);
    MPI_Bcast(out, WORDS, WORD, 0, world);
    check("a broadcast", out, WORDS, 0);
    MPI_Reduce(out, in, WORDS, WORD, MPI_SUM, 0, world);
    MPI_Allreduce(out, in, WORDS, WORD, MPI_MAX, world);
    check("a maximum", in, WORDS, 0);
    MPI_Gather(out, WORDS, WORD, in, WORDS, WORD, 0, world);
    MPI_Iallgather(out, WORDS, WORD, in, WORDS, WORD, world, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Scatter(out, WORDS, WORD, in, WORDS, WORD, 0, world);
    MPI_Alltoall(out, WORDS, WORD, in, WORDS, WORD, world);
    MPI_Reduce_scatter_block(out, in, WORDS, WORD, MPI_SUM, world);
    MPI_Scan(out, in, WORDS, WORD, MPI_SUM, copy);
    MPI_Neighbor_allgather(out, WORDS, WORD, in, WORDS, WORD, ring);
    /* Debian's Open MPI has no one-sided communication over TCP. */
    MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN);
    if (MPI_Win_create(in, sizeof in, 8, MPI_INFO_NULL, world, &window) != MPI_SUCCESS) return;
    MPI_Win_fence(0, window);
    MPI_Put(out, WORDS, WORD, next, 0, WORDS, WORD, window);
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
    if (rank == 0) printf("has windows\n");
}

static void *reduce(void *unused) {
    static uint64_t words[WORDS], sums[WORDS];
    fill(words, WORDS, 7);
    for (int i = 0; i < 8; i++) MPI_Reduce(words, sums, WORDS, WORD, MPI_MAX, 1, pair);
    if (rank == 1) check("a maximum", sums, WORDS, 7);
    return unused;
}

static void two_threads(void) {
    pthread_t thread;
    MPI_Comm_dup(MPI_COMM_WORLD, &pair);
    pthread_create(&thread, NULL, reduce, NULL);
    for (int i = 0; i < 8; i++) {
        if (rank == 0) fill(out, WORDS, i);
        MPI_Bcast(out, WORDS, WORD, 0, MPI_COMM_WORLD);
        check("a broadcast", out, WORDS, i);
    }
    pthread_join(thread, NULL);
}

static void send_own_bytes(const char *host) {
    struct addrinfo *peer;
    expect("the lookup", getaddrinfo(host, "22", &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &peer), 0);
    int fd = socket(peer->ai_family, SOCK_STREAM, 0);
    expect("connect", connect(fd, peer->ai_addr, peer->ai_addrlen), 0);
    expect("write", write(fd, "SSH-2.0-", 8), 8);
}

int main(int argc, char **argv) {
    int has_threads = argc == 2 && strcmp(argv[1], "threads") == 0;
    join_job(has_threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE);
    MPI_Barrier(MPI_COMM_WORLD);
    if (argc == 3 && rank == 0) send_own_bytes(argv[2]);
    if (has_threads) two_threads();
    else each_primitive();
    MPI_Finalize();
}
