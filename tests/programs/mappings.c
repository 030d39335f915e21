/* Keeps data with holes in memory of every protection, in a private mapping of a file and in the heap, and
 * has a child that shares it copy-on-write. Checks all of it when the gate opens. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "gate.h"

enum { WORDS = 3 << 20, BYTES = WORDS * 8, PAGE_WORDS = 512, AREAS = 6 };

/* Every third page stays untouched, or zero. */
static uint64_t word(int area, int i, int generation) { return i / PAGE_WORDS % 3 ? mix(area + 8 * i + generation) : 0; }

static void fill(uint64_t *words, int area, int generation) {
    for (int i = 0; i < WORDS; i++) {
        if (words[i] != word(area, i, generation)) words[i] = word(area, i, generation);
    }
}

int main(void) {
    int protections[AREAS] = {PROT_READ | PROT_WRITE, PROT_READ, PROT_NONE, PROT_READ | PROT_EXEC};
    uint64_t *areas[AREAS];
    for (int area = 0; area < 4; area++) areas[area] = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int file = open("backing", O_RDWR | O_CREAT, 0600);
    if (ftruncate(file, BYTES) != 0) return 1;
    areas[4] = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
    areas[5] = sbrk(BYTES);
    for (int area = 0; area < AREAS; area++) fill(areas[area], area, 0);
    for (int area = 0; area < 4; area++) mprotect(areas[area], BYTES, protections[area]);
    setlinebuf(stdout);
    pid_t child = fork();
    if (child == 0) fill(areas[0], 0, 7), puts("start");

    while (!gate_allows(1)) nap(1000);
    for (int area = 0; area < AREAS; area++) {
        if (area == 2) mprotect(areas[area], BYTES, PROT_READ);
        for (int i = 0; i < WORDS; i++) {
            if (areas[area][i] != word(area, i, child == 0 && area == 0 ? 7 : 0)) return fprintf(stderr, "area %d, word %d\n", area, i), 3;
        }
    }
    int status = 0;
    if (child != 0 && waitpid(child, &status, 0) == child && status == 0) puts("all there");
    return status != 0;
}
