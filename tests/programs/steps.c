/* The shared test program. It is deterministic, and checks every word that it receives or keeps.
 *
 * In each round (see rounds.h) it starts large messages, rewrites all its memory, naps with the
 * messages in flight, and finishes them.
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
#include <string.h>

#include "rounds.h"

enum pattern { RING, ALL, FANIN, SHIFT, COLLECTIVE, MIXED, PATTERNS };
static const char *const pattern_names[PATTERNS] = {"ring", "all", "fanin", "shift", "collective", "mixed"};

static enum pattern pattern = RING;
static uint64_t steps = 10;
static size_t message_words = 256 << 7, memory_words = 1 << 17;
static long nap_ms = 10;
static int spin, model;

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

static void rewrite_memory(uint64_t label) {
    static uint64_t *memory, seed;
    if (memory)
        check("its memory", memory, memory_words, seed);
    else
        memory = malloc(memory_words * 8 + 8);
    fill(memory, memory_words, seed = ~seed_of(label, rank));
}

#ifdef NO_MPI
static uint64_t exchange(uint64_t label, uint64_t step, uint64_t state) {
    rewrite_memory(label);
    nap(nap_ms * 1000);
    return 0;
}
#else
/* A message is its sender's state, then words that follow from that and the label. */
static uint64_t exchange(uint64_t label, uint64_t step, uint64_t state) {
    static uint64_t *out, *inbox;
    size_t words = 1 + message_words;
    if (!out) out = malloc(words * 8), inbox = malloc(words * 8 * size);
    out[0] = state;
    fill(out + 1, message_words, state ^ seed_of(label, rank));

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
    rewrite_memory(label);
    nap(nap_ms * 1000);
    for (int i = 0; spin && i < count; i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    finish(count, requests);

    uint64_t digest = 0;
    for (int peer = 0; peer < size; peer++) {
        if (!sends(step, peer, rank)) continue;
        const uint64_t *in = inbox + peer * words;
        check("a message", in + 1, message_words, in[0] ^ seed_of(label, peer));
        digest += mix(in[0]);
    }
    return digest;
}
#endif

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
    join_job(MPI_THREAD_SINGLE);
#endif
    run_steps(steps, exchange);
#ifndef NO_MPI
    MPI_Finalize();
#endif
    return 0;
}
