/* What test programs share: the gate by which a test controls their progress, and a hash. */
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

/* Whether the test lets the program take this step yet (Cluster::hold_at). The limit is the text of
 * a symbolic link, so reading it is atomic and leaves no open file for a checkpoint to find. */
static inline int gate_allows(uint64_t step) {
    char limit[32] = {0};
    return readlink("gate", limit, sizeof limit - 1) < 0 || step <= strtoull(limit, NULL, 10);
}

static inline void nap(long microseconds) {
    nanosleep(&(struct timespec){microseconds / 1000000, microseconds % 1000000 * 1000}, NULL);
}

/* Scrambles a word, one to one. */
static inline uint64_t mix(uint64_t x) {
    x = (x ^ x >> 31) * 0x9e3779b97f4a7c15u + 1;
    return (x ^ x >> 29) * 0xd6e8feb86659fd93u;
}
