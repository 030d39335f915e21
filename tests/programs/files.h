/* What the programs of the file tests share. */
#pragma once

#define _GNU_SOURCE
#include "gate.h"
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum { STEPS = 8, PAGE = 4096 };

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: %s (%s)\n", __FILE__, __LINE__, #condition, strerror(errno));  \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

static inline void wait_for_gate(int step) {
    while (!gate_allows(step))
        nap(5000);
}

static inline void report(int step) {
    printf("step %d done\n", step);
    fflush(stdout);
}

static inline void *map_shared(int fd, size_t length) {
    void *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static inline int sized(int fd, off_t length) {
    CHECK(fd >= 0 && ftruncate(fd, length) == 0);
    return fd;
}
