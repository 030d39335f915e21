/* The benchmark's job: field MIB RANK rewrites its share of a smooth, noisy field of doubles for ever.
 * With 0 MiB it only watches the clock, beside a program that cannot.
 *
 * Whenever the link "epoch" changes it points the link "gap.RANK" at "EPOCH SECONDS", the longest gap
 * between its clock reads in the epoch that has ended. "swept.RANK" names the last epoch in which it
 * has rewritten everything. If it has a descriptor 3, it appends a line there in each epoch.
 *
 * With FIELD_KIB it writes the field once, and then rewrites only the next so many KiB: whenever the link "change"
 * changes, or with FIELD_EACH_SECOND in each second. */
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>

#include "gate.h"

enum { BLOCK = 1 << 14 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* Bypasses the C library, whose `syscall` ckpt watches too. */
static long raw_syscall(long number, const char *first, const char *second) {
    __asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second) : "rcx", "r11", "memory");
    return number;
}

static void post(const char *name, long rank, const char *text) {
    char path[64];
    snprintf(path, sizeof path, "%s.%ld", name, rank);
    /* A restart must not take the links for the job's files and undo them. */
    raw_syscall(SYS_unlink, path, NULL);
    if (raw_syscall(SYS_symlink, text, path) != 0) exit(1);
}

/* Whether the link has another text than `seen`, which then gets it. */
static int has_changed(const char *link, char seen[32]) {
    char current[32] = "";
    return readlink(link, current, sizeof current - 1) > 0 && strcmp(current, seen) != 0 && strcpy(seen, current);
}

int main(int count, char **arguments) {
    long blocks = atol(arguments[1]) * (1 << 20) / sizeof(double) / BLOCK;
    long rank = atol(count > 2 ? arguments[2] : getenv("PMI_RANK"));
    long blocks_per_change = getenv("FIELD_KIB") ? atol(getenv("FIELD_KIB")) * 1024 / sizeof(double) / BLOCK : 0;
    int changes_each_second = getenv("FIELD_EACH_SECOND") != NULL, has_log = fcntl(3, F_GETFL) > 0 && fcntl(3, F_GETFL) & O_APPEND;
    double *field = malloc(blocks * BLOCK * sizeof(double)), last = now(), gap = 0;
    uint64_t noise = mix(rank + 1);
    char epoch[32] = "", change[32] = "", report[64];
    for (long turn = 0, epoch_began = 0, written = 0, allowed = blocks;; turn++) {
        if (blocks && (!blocks_per_change || written < allowed)) {
            for (long i = written++ % blocks * BLOCK, end = i + BLOCK; i < end; i++) {
                field[i] = 300 + 50 * sin((rank * blocks * BLOCK + i) / 1e5) + (mix(noise++) >> 11) * 0x1p-53 * 0.001;
            }
        }
        __asm__ volatile("" : : "r"(field) : "memory");
        if (!blocks) nap(1000);
        double time = now();
        if (blocks_per_change && (changes_each_second ? (long)time != (long)last : has_changed("change", change))) {
            allowed += blocks_per_change;
        }
        gap = fmax(gap, time - last), last = time;

        if (has_changed("epoch", epoch)) {
            snprintf(report, sizeof report, "%s %f", epoch, gap);
            post("gap", rank, report);
            if (has_log) dprintf(3, "%s\n", report);
            gap = 0, epoch_began = turn;
        }
        if (turn - epoch_began == blocks && epoch[0]) post("swept", rank, epoch);
    }
}
