/* Has many messages of all lengths outstanding between all ranks, and takes them in every way that MPI has
 * (see rounds.h). It checks each word and length, and the order of each sender's messages.
 *
 *   matching STEPS [threads | hoard]
 *
 * With "threads", two threads of each rank do so at once. With "hoard", rank 0 is first sent HOARD_MIB in large
 * messages, prints "hoarding", and takes them only once the gate allows step 1. */
#include <pthread.h>
#include <string.h>

#include "rounds.h"

enum { PER_PEER = 6, MAX_RANKS = 8, MAX_WORDS = 1 << 16, MESSAGES = PER_PEER * MAX_RANKS, THREADS = 2 };
enum { HOARD_MIB = 256, HOARD_MESSAGES = 8 };
enum style { POSTED_FIRST, ANY_SOURCE, LAST_TAG_FIRST, PROBED, CLAIMED, STYLES };
#define WORD MPI_UINT64_T

/* One thread's round. */
struct round {
    MPI_Comm world;
    uint64_t label, digest;
    /* How many messages with each tag have come from each rank. */
    int seen[MAX_RANKS][2];
    uint64_t *out[MESSAGES], *in[MESSAGES];
};

static struct round rounds[THREADS];
static int threads = 1;

static uint64_t seed_for(const struct round *round, int from, int to, int index) {
    return mix(seed_of(round->label, from) + ((round - rounds) * MAX_RANKS + to) * PER_PEER + index);
}

static int words_for(uint64_t seed) {
    static const int most[] = {1, 8, 300, 4000, MAX_WORDS, MAX_WORDS};
    return (seed >> 8) % most[seed % 6];
}

/* A sender's messages have the tags 0 and 1 in turn. */
static void take(struct round *round, const uint64_t *words, const MPI_Status *status, int is_in_order) {
    int *seen = round->seen[status->MPI_SOURCE], count;
    if (is_in_order) expect("the tag", status->MPI_TAG, (seen[0] + seen[1]) % 2);
    uint64_t seed = seed_for(round, status->MPI_SOURCE, rank, 2 * seen[status->MPI_TAG]++ + status->MPI_TAG);
    MPI_Get_count(status, WORD, &count);
    round->digest += check("a message", words, expect("the length", count, words_for(seed)), seed);
}

static void wait_for(MPI_Request *request, MPI_Status *status) {
    for (int done; MPI_Test(request, &done, status), !done;) nap(200);
}

static void receive(struct round *round, int from, int tag, int words, int is_in_order) {
    MPI_Request request;
    MPI_Status status;
    MPI_Irecv(round->in[0], words, WORD, from, tag, round->world, &request);
    wait_for(&request, &status);
    take(round, round->in[0], &status, is_in_order);
}

static void probe_and_receive(struct round *round) {
    MPI_Status status;
    int found, words;
    while (MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, round->world, &found, &status), !found) nap(200);
    MPI_Get_count(&status, WORD, &words);
    receive(round, status.MPI_SOURCE, status.MPI_TAG, words, 1);
}

/* Claims a sender's first message, and receives it after all the others. */
static void claim_and_receive(struct round *round, int from) {
    MPI_Message first;
    MPI_Request requests[PER_PEER];
    MPI_Status status;
    for (int found; MPI_Improbe(from, MPI_ANY_TAG, round->world, &found, &first, &status), !found;) nap(200);
    for (int i = 1; i < PER_PEER; i++) MPI_Irecv(round->in[i], MAX_WORDS, WORD, from, MPI_ANY_TAG, round->world, &requests[i]);
    nap(2000);
    MPI_Imrecv(round->in[0], MAX_WORDS, WORD, &first, &requests[0]);
    for (int i = 0; i < PER_PEER; i++) {
        wait_for(&requests[i], &status);
        take(round, round->in[i], &status, 1);
    }
}

static void *run_round(void *argument) {
    struct round *round = argument;
    enum style style = round->label % STYLES;
    int count = size * PER_PEER, cancelled;
    MPI_Request sends[MESSAGES], receives[MESSAGES], spare;
    MPI_Status status;
    memset(round->seen, 0, sizeof round->seen);
    round->digest = 0;

    MPI_Irecv(NULL, 0, WORD, (rank + 1) % size, 9, round->world, &spare);
    for (int i = 0; style == POSTED_FIRST && i < count; i++)
        MPI_Irecv(round->in[i], MAX_WORDS, WORD, MPI_ANY_SOURCE, MPI_ANY_TAG, round->world, &receives[i]);
    for (int i = 0; i < count; i++) {
        uint64_t seed = seed_for(round, rank, i / PER_PEER, i % PER_PEER);
        fill(round->out[i], words_for(seed), seed);
        (seed >> 40 & 3 ? MPI_Isend : MPI_Issend)(round->out[i], words_for(seed), WORD, i / PER_PEER, i % 2, round->world, &sends[i]);
    }
    /* The rank is outside MPI, with its messages on their way. */
    nap(3000 * (1 + (round->label + rank) % 3));

    for (int i = 0; i < count; i++) {
        if (style == POSTED_FIRST) wait_for(&receives[i], &status), take(round, round->in[i], &status, 1);
        if (style == ANY_SOURCE) receive(round, MPI_ANY_SOURCE, MPI_ANY_TAG, MAX_WORDS, 1);
        if (style == LAST_TAG_FIRST) receive(round, i % size, i < count / 2, MAX_WORDS, 0);
        if (style == PROBED) probe_and_receive(round);
        if (style == CLAIMED && i < size) claim_and_receive(round, i);
    }
    MPI_Cancel(&spare);
    wait_for(&spare, &status);
    MPI_Test_cancelled(&status, &cancelled);
    expect("a cancelled receive", cancelled, 1);
    finish(count, sends);
    return NULL;
}

static uint64_t work(uint64_t label, uint64_t step, uint64_t state) {
    pthread_t other;
    for (int i = 0; i < threads; i++) rounds[i].label = label + i;
    if (threads > 1) pthread_create(&other, NULL, run_round, &rounds[1]);
    run_round(&rounds[0]);
    if (threads > 1) pthread_join(other, NULL);
    return rounds[0].digest + rounds[1].digest;
}

static void hoard(void) {
    size_t words = (HOARD_MIB << 17) / HOARD_MESSAGES;
    uint64_t *all = malloc(8 * words * (rank == 0 ? 1 : HOARD_MESSAGES));
    MPI_Request requests[HOARD_MESSAGES];
    for (int i = 0; rank == size - 1 && i < HOARD_MESSAGES; i++) {
        fill(all + i * words, words, i);
        MPI_Isend(all + i * words, words, WORD, 0, 0, MPI_COMM_WORLD, &requests[i]);
    }
    sum_of_ranks(0);
    if (rank == 0) puts("hoarding"), fflush(stdout);
    while (!sum_of_ranks(rank == 0 && gate_allows(1))) nap(1000);
    for (int i = 0; rank == 0 && i < HOARD_MESSAGES; i++) {
        MPI_Recv(all, words, WORD, size - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        check("a hoarded message", all, words, i);
    }
    if (rank == size - 1) finish(HOARD_MESSAGES, requests);
    free(all);
}

int main(int count, char **arguments) {
    const char *mode = count > 2 ? arguments[2] : "";
    threads = strcmp(mode, "threads") == 0 ? THREADS : 1;
    join_job(threads > 1 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE);
    expect("a job of 2 to 8 ranks", size >= 2 && size <= MAX_RANKS, 1);
    for (struct round *round = rounds; round < rounds + threads; round++) {
        MPI_Comm_dup(MPI_COMM_WORLD, &round->world);
        for (int i = 0; i < size * PER_PEER; i++) round->out[i] = malloc(8 * MAX_WORDS), round->in[i] = malloc(8 * MAX_WORDS);
    }
    if (strcmp(mode, "hoard") == 0) hoard();
    run_steps(atoi(arguments[1]), work);
    for (int i = 0; i < threads; i++) MPI_Comm_free(&rounds[i].world);
    return MPI_Finalize();
}
