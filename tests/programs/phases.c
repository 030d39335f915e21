/* The experiments of docs/flow.md. Rank 0 prints the results.
 *
 *   phases alternate ROUNDS SECONDS   MPI_Bcast for that long, then MPI_Reduce, and so on. Prints
 *                                     "phase NAME START END" by the wall clock, and checks the data.
 *   phases latency TIMES [changing]   prints the median seconds of an 8-byte message between two ranks.
 *                                     With "changing", every other round trip is two broadcasts.
 *   phases exchange KIB TIMES [MIB]   MPI_Alltoallv in which ranks 2n and 2n+1 swap KIB. Prints "exchange
 *                                     START END" for each. It also ends once there is a file "stop". Each
 *                                     rank holds MIB of memory that cannot be compressed.
 */
#include <string.h>

#include "rounds.h"

static double wall_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static void alternate(int rounds, double seconds) {
    enum { WORDS = 1 << 18 };
    static uint64_t words[WORDS], sums[WORDS];
    for (int phase = 0; phase < 2 * rounds; phase++) {
        MPI_Barrier(MPI_COMM_WORLD);
        double start = wall_clock();
        for (int goes_on = 1; goes_on;) {
            for (int i = 0; i < WORDS; i++) words[i] = phase % 2 || rank == 0 ? i + phase : 0;
            if (phase % 2 == 0) {
                MPI_Bcast(words, WORDS, MPI_UINT64_T, 0, MPI_COMM_WORLD);
                for (int i = 0; i < WORDS; i++) expect("a broadcast", words[i], i + phase);
            } else {
                MPI_Reduce(words, sums, WORDS, MPI_UINT64_T, MPI_SUM, 0, MPI_COMM_WORLD);
                for (int i = 0; rank == 0 && i < WORDS; i++) expect("a sum", sums[i], (uint64_t)size * (i + phase));
            }
            goes_on = sum_of_ranks(rank == 0 && wall_clock() < start + seconds);
        }
        if (rank == 0) printf("phase %s %.6f %.6f\n", phase % 2 ? "reduce" : "bcast", start, wall_clock());
    }
}

static int ascending(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

static void latency(int times, int changes_call) {
    double *seconds = malloc(times * sizeof *seconds);
    uint64_t word = 0;
    for (int i = 0; i < times; i++) {
        double start = MPI_Wtime();
        for (int sender = 0; sender < 2; sender++) {
            if (changes_call && i % 2) MPI_Bcast(&word, 1, MPI_UINT64_T, sender, MPI_COMM_WORLD);
            else if (rank == sender) MPI_Send(&word, 1, MPI_UINT64_T, 1 - rank, 0, MPI_COMM_WORLD);
            else MPI_Recv(&word, 1, MPI_UINT64_T, sender, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }
        seconds[i] = (MPI_Wtime() - start) / 2;
    }
    qsort(seconds, times, sizeof *seconds, ascending);
    if (rank == 0) printf("%g\n", seconds[times / 2]);
}

static void exchange(int kib, int times, size_t held_words) {
    int counts[size], offsets[size], words = kib << 7;
    uint64_t *out = malloc(words * 8ul), *in = malloc(words * 8ul);
    for (int peer = 0; peer < size; peer++) counts[peer] = peer == (rank ^ 1) ? words : 0, offsets[peer] = 0;
    fill(out, words, rank);
    uint64_t *held = malloc(held_words * 8 + 8), seed = seed_of(1, rank);
    fill(held, held_words, seed);
    for (int i = 0, stops = sum_of_ranks(0); i < times && !stops; i++) {
        double start = wall_clock();
        MPI_Request request;
        MPI_Ialltoallv(out, counts, offsets, MPI_UINT64_T, in, counts, offsets, MPI_UINT64_T, MPI_COMM_WORLD, &request);
        finish(1, &request);
        stops = sum_of_ranks(rank == 0 && access("stop", F_OK) == 0);
        if (rank == 0) printf("exchange %.6f %.6f\n", start, wall_clock());
        check("a message", in, words, rank ^ 1);
    }
    check("its memory", held, held_words, seed);
}

int main(int argc, char **argv) {
    join_job(MPI_THREAD_SINGLE);
    setlinebuf(stdout);
    if (argc == 4 && strcmp(argv[1], "alternate") == 0) alternate(atoi(argv[2]), atof(argv[3]));
    else if (argc >= 3 && strcmp(argv[1], "latency") == 0) latency(atoi(argv[2]), argc > 3);
    else if (argc >= 4 && strcmp(argv[1], "exchange") == 0)
        exchange(atoi(argv[2]), atoi(argv[3]), argc > 4 ? atol(argv[4]) << 17 : 0);
    else MPI_Abort(MPI_COMM_WORLD, 2);
    MPI_Finalize();
}
