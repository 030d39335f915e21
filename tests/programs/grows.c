/* grows MIB...: takes that much more memory in each step, and checks all of it at the end. */
#include <stdio.h>

#include "gate.h"

int main(int argc, char **argv) {
    uint64_t *areas[argc];
    size_t words[argc];
    for (int step = 1; step < argc; step++) {
        while (!gate_allows(step)) nap(10000);
        words[step] = strtoul(argv[step], NULL, 10) << 17;
        areas[step] = malloc(words[step] * sizeof(uint64_t));
        for (size_t word = 0; word < words[step]; word++) areas[step][word] = mix(word * argc + step);
        printf("step %d done\n", step);
        fflush(stdout);
    }
    for (int step = 1; step < argc; step++)
        for (size_t word = 0; word < words[step]; word++)
            if (areas[step][word] != mix(word * argc + step)) return 1;
    puts("all there");
}
