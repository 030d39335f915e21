/* One process with 64 MiB of noise, of which each step rewrites just under 5%, in three blocks of
 * 1 MiB at odd places. Step 2 also grows the heap. It prints what steps.c prints. */
#include <inttypes.h>
#include <malloc.h>
#include <stdio.h>

#include "gate.h"

enum { BLOCK = (1 << 20) / 8, WORDS = 64 * BLOCK, GROWTH = BLOCK / 4, STEPS = 4 };

static void fill(uint64_t *words, size_t count, uint64_t seed) {
    for (size_t i = 0; i < count; i++) words[i] = mix(mix(seed) + i);
}

int main(void) {
    setlinebuf(stdout);
    mallopt(M_MMAP_MAX, 0);
    uint64_t *heap = malloc(WORDS * 8), *grown = NULL, sum = 0;
    fill(heap, WORDS, 0);
    puts("start");
    for (uint64_t step = 1; step <= STEPS; step++) {
        while (!gate_allows(step)) nap(10000);
        for (uint64_t block = 0; block < 3; block++)
            fill(heap + (20 * block + 3 * step) * BLOCK + 12345, BLOCK, 10 * step + block);
        if (step == 2) fill(grown = malloc(GROWTH * 8), GROWTH, 99);
        printf("step %" PRIu64 " done\n", step);
    }
    for (size_t i = 0; i < WORDS; i++) sum = mix(sum ^ heap[i] ^ grown[i % GROWTH]);
    printf("checksum %016" PRIx64 "\n", sum);
}
