/* The main loop of the test programs that go in steps.
 *
 * A program works in rounds. A round that the gate allows is a step, and feeds the checksum. Other
 * rounds repeat the last step's work and checks on other data, so a test can hold the job at a step
 * for as long as it likes, and the checksum stays the same.
 *
 * Rank 0 prints "start", "step N done" for N from 1, and "checksum HEX". A wrong word ends the job
 * with status 3. With NO_MPI there is one plain process.
 */
#pragma once

#include <inttypes.h>
#include <stdio.h>
#ifndef NO_MPI
#include <mpi.h>
#endif

#include "gate.h"

static int rank, size = 1;

/* Does one round of `step`, and returns a digest of what it received. `label` is the same on all
 * ranks and new in each round; `state` is this rank's own. */
typedef uint64_t round_function(uint64_t label, uint64_t step, uint64_t state);

static inline uint64_t seed_of(uint64_t label, int owner) { return mix(label << 20 | owner); }

static inline void fill(uint64_t *words, size_t count, uint64_t seed) {
    for (size_t i = 0; i < count; i++) words[i] = mix(seed + i);
}

static inline uint64_t expect(const char *what, uint64_t found, uint64_t right) {
    if (found == right) return found;
    fprintf(stderr, "rank %d: %s: found %016" PRIx64 " for %016" PRIx64 "\n", rank, what, found, right);
    exit(3);
}

/* Checks what `fill` wrote, and returns its sum. */
static inline uint64_t check(const char *what, const uint64_t *words, size_t count, uint64_t seed) {
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) sum += expect(what, words[i], mix(seed + i));
    return sum;
}

static inline uint64_t advance(uint64_t state, uint64_t step, uint64_t digest) { return mix(state + step) ^ digest; }

#ifdef NO_MPI
static inline uint64_t sum_of_ranks(uint64_t value) { return value; }
#else
/* As MPI_Waitall, but naps between polls, as tests run many more ranks than there are cores. */
static inline void finish(int count, MPI_Request *requests) {
    for (int i = 0; i < count; i++) {
        int done;
        for (int polls = 1; MPI_Test(&requests[i], &done, MPI_STATUS_IGNORE), !done; polls++)
            if (polls % 8 == 0) nap(polls < 64 ? 500 : 500 * size);
    }
}

static inline uint64_t sum_of_ranks(uint64_t value) {
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, &value, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD, &request);
    finish(1, &request);
    return value;
}

static inline void join_job(int thread_level) {
    int provided;
    MPI_Init_thread(NULL, NULL, thread_level, &provided);
    expect("the thread level", provided >= thread_level, 1);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
}
#endif

static inline void run_steps(uint64_t steps, round_function *work) {
    static char line_buffer[256];
    setvbuf(stdout, line_buffer, _IOLBF, sizeof line_buffer);
    if (rank == 0) printf("start\n");

    uint64_t state = rank;
    for (uint64_t held_label = 1ul << 32, done = 0; done < steps;) {
        int allowed = sum_of_ranks(rank == 0 && gate_allows(done + 1));
        done += allowed;
        uint64_t digest = work(allowed ? done : held_label++, done, state);
        if (allowed) state = advance(state, done, digest);
        /* No rank runs ahead, and a step is announced once all have taken it. */
        expect("the sum of the ranks' steps", sum_of_ranks(done), done * size);
        if (allowed && rank == 0) printf("step %" PRIu64 " done\n", done);
    }
    uint64_t checksum = sum_of_ranks(state);
    if (rank == 0) printf("checksum %016" PRIx64 "\n", checksum);
}
