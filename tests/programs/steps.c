/* The shared test program. It is deterministic, and checks every word that it receives or keeps.
 *
 * It works in rounds: start large messages, rewrite all its memory, nap with the messages in flight,
 * and finish them. A round that the gate allows is a step, and feeds the checksum. Other rounds do
 * the same work and the same checks, so a test can hold the job at a step for as long as it likes.
 *
 * Rank 0 prints "start", "step N done" for N from 1, and "checksum HEX". A wrong word ends the job
 * with status 3. Built with NO_MPI, it is one plain process.
 *
 *   --steps N         10
 *   --pattern NAME    ring; all (each to each); fanin (all to rank 0); shift (a new peer at each
 *                     step, so connections are first made late); collective; mixed (each in turn)
 *   --message-kib N   256
 *   --memory-mib N    1
 *   --nap-ms N        10
 *   --spin            wait inside the library, as most programs do, at the cost of a core per rank
 *   --model RANKS     only print the checksum that this many ranks would reach
 */
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#ifndef NO_MPI
#include <mpi.h>
#endif

#include "gate.h"

enum pattern { RING, ALL, FANIN, SHIFT, COLLECTIVE, MIXED, PATTERNS };
static const char *const pattern_names[PATTERNS] = {"ring", "all", "fanin", "shift", "collective", "mixed"};

static enum pattern pattern = RING;
static uint64_t steps = 10;
static size_t message_words = 256 << 7, memory_words = 1 << 17;
static long nap_ms = 10;
static int spin, model, rank, size = 1;

static enum pattern pattern_at(uint64_t step) { return pattern == MIXED ? step % MIXED : pattern; }

static int sends(uint64_t step, int from, int to) {
    if (from == to) return 0;
    switch (pattern_at(step)) {
    case RING: return to == (from + 1) % size || from == (to + 1) % size;
    case FANIN: return to == 0;
    case SHIFT: return to == (int)((from + 1 + step % (size - 1)) % size);
    default: return 1;
    }
}

static void fill(uint64_t *words, size_t count, uint64_t seed) {
    for (size_t i = 0; i < count; i++) words[i] = mix(seed + i);
}

static void check(const char *what, const uint64_t *words, size_t count, uint64_t seed) {
    for (size_t i = 0; i < count; i++) {
        if (words[i] == mix(seed + i)) continue;
        fprintf(stderr, "steps: rank %d: word %zu of %s is wrong: %016" PRIx64 "\n", rank, i, what, words[i]);
        exit(3);
    }
}

static uint64_t seed_of(uint64_t round, int owner) { return mix(round << 20 | owner); }

static void rewrite_memory(uint64_t round) {
    static uint64_t *memory;
    if (memory)
        check("its memory", memory, memory_words, ~seed_of(round - 1, rank));
    else
        memory = malloc(memory_words * 8 + 8);
    fill(memory, memory_words, ~seed_of(round, rank));
}

#ifdef NO_MPI
static uint64_t from_rank_0(uint64_t value) { return value; }
static uint64_t sum_of_ranks(uint64_t value) { return value; }

static uint64_t exchange(uint64_t round, uint64_t step, uint64_t state) {
    rewrite_memory(round);
    nap(nap_ms * 1000);
    return 0;
}
#else
/* Naps between polls, as tests run many more ranks than there are cores. */
static void finish(int count, MPI_Request *requests) {
    for (int i = 0; i < count; i++) {
        int done = 0;
        if (spin) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        for (int polls = 1; MPI_Test(&requests[i], &done, MPI_STATUS_IGNORE), !done; polls++)
            if (polls % 8 == 0) nap(polls < 64 ? 500 : 500 * size);
    }
}

static uint64_t from_rank_0(uint64_t value) {
    MPI_Request request;
    MPI_Ibcast(&value, 1, MPI_UINT64_T, 0, MPI_COMM_WORLD, &request);
    finish(1, &request);
    return value;
}

static uint64_t sum_of_ranks(uint64_t value) {
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, &value, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD, &request);
    finish(1, &request);
    return value;
}

/* One round. A message is its sender's state, then words that follow from that and the round.
 * Returns a digest of the states received. */
static uint64_t exchange(uint64_t round, uint64_t step, uint64_t state) {
    static uint64_t *out, *inbox;
    size_t words = 1 + message_words;
    if (!out) out = malloc(words * 8), inbox = malloc(words * 8 * size);
    out[0] = state;
    fill(out + 1, message_words, state ^ seed_of(round, rank));

    MPI_Request requests[2 * size];
    int count = 0;
    if (pattern_at(step) == COLLECTIVE)
        MPI_Iallgather(out, words, MPI_UINT64_T, inbox, words, MPI_UINT64_T, MPI_COMM_WORLD, &requests[count++]);
    else
        for (int peer = 0; peer < size; peer++) {
            if (sends(step, peer, rank))
                MPI_Irecv(inbox + peer * words, words, MPI_UINT64_T, peer, 0, MPI_COMM_WORLD, &requests[count++]);
            if (sends(step, rank, peer)) MPI_Isend(out, words, MPI_UINT64_T, peer, 0, MPI_COMM_WORLD, &requests[count++]);
        }
    rewrite_memory(round);
    nap(nap_ms * 1000);
    finish(count, requests);

    uint64_t digest = 0;
    for (int peer = 0; peer < size; peer++) {
        if (!sends(step, peer, rank)) continue;
        const uint64_t *in = inbox + peer * words;
        check("a message", in + 1, message_words, in[0] ^ seed_of(round, peer));
        digest += mix(in[0]);
    }
    return digest;
}
#endif

static uint64_t advance(uint64_t state, uint64_t step, uint64_t digest) { return mix(state + step) ^ digest; }

static uint64_t modelled_checksum(void) {
    uint64_t states[size], digests[size], sum = 0;
    for (int i = 0; i < size; i++) states[i] = i;
    for (uint64_t step = 1; step <= steps; step++) {
        memset(digests, 0, sizeof digests);
        for (int to = 0; to < size; to++)
            for (int from = 0; from < size; from++)
                if (sends(step, from, to)) digests[to] += mix(states[from]);
        for (int i = 0; i < size; i++) states[i] = advance(states[i], step, digests[i]);
    }
    for (int i = 0; i < size; i++) sum += states[i];
    return sum;
}

static void parse(int argc, char **argv) {
    static const struct option options[] = {{"steps", 1, 0, 's'},      {"pattern", 1, 0, 'p'}, {"message-kib", 1, 0, 'k'},
                                            {"memory-mib", 1, 0, 'm'}, {"nap-ms", 1, 0, 'n'},  {"spin", 0, &spin, 1},
                                            {"model", 1, 0, 'r'},      {0}};
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        switch (option) {
        case 's': steps = atol(optarg); break;
        case 'k': message_words = atol(optarg) << 7; break;
        case 'm': memory_words = atol(optarg) << 17; break;
        case 'n': nap_ms = atol(optarg); break;
        case 'r': model = size = atoi(optarg); break;
        case 'p':
            for (pattern = 0; pattern < PATTERNS && strcmp(optarg, pattern_names[pattern]);) pattern++;
            if (pattern == PATTERNS) fprintf(stderr, "steps: no pattern %s\n", optarg), exit(2);
            break;
        case '?': exit(2);
        }
    }
}

int main(int argc, char **argv) {
    parse(argc, argv);
    if (model) return printf("%016" PRIx64 "\n", modelled_checksum()) < 0;
#ifndef NO_MPI
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
#endif
    static char line_buffer[256];
    setvbuf(stdout, line_buffer, _IOLBF, sizeof line_buffer);
    if (rank == 0) printf("start\n");

    uint64_t state = rank;
    for (uint64_t round = 1, done = 0; done < steps; round++) {
        int allowed = from_rank_0(rank == 0 && gate_allows(done + 1));
        uint64_t digest = exchange(round, done + allowed, state);
        if (allowed) state = advance(state, ++done, digest);
        /* No rank runs ahead, and a step is announced once all have taken it. */
        if (sum_of_ranks(done) != done * size) fprintf(stderr, "steps: the ranks are out of step\n"), exit(3);
        if (allowed && rank == 0) printf("step %" PRIu64 " done\n", done);
    }
    uint64_t checksum = sum_of_ranks(state);
    if (rank == 0) printf("checksum %016" PRIx64 "\n", checksum);
#ifndef NO_MPI
    MPI_Finalize();
#endif
    return 0;
}
