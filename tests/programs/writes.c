/* writes SEED STEPS changes its memory in a few seeded ways at each step, and then stands still at the gate.
 * After a step it prints the checksum of its two areas. Each way comes up in turn, beside random ones. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include "gate.h"

enum { PAGE = 4096, HUGE = 2 << 20, AREA = 20 << 20 };

/* The first has small pages, and the second huge ones where the kernel gives them. The tests know these addresses. */
static char *const areas[2] = {(char *)0x100000000, (char *)0x200000000};
static char *const elsewhere = (char *)0x300000000;
static uint64_t state;
static const char *program;

#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static uint64_t below(uint64_t limit) { return (state = mix(state)) % limit; }

static void fill(char *start, size_t length) {
    uint64_t word = below(UINT64_MAX);
    for (size_t at = 0; at < length; at += 1024) *(uint64_t *)(start + at) = word + at;
}

static void map(char *start, size_t length) {
    CHECK(mmap(start, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == start);
    madvise(start, length, start >= areas[1] ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

static void move(char *from, char *to, size_t length) {
    CHECK(mremap(from, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, to) == to);
}

static char *any_page(void) { return areas[below(2)] + below(AREA / PAGE - 16) * PAGE; }
static char *any_huge_page(void) { return areas[below(2)] + below(AREA / HUGE) * HUGE; }
static char *any_word(void) { return any_page() + below(PAGE / 8) * 8; }

static void store(void) { *any_word() += 1; }

static void read_from_socket(void) {
    int ends[2];
    uint64_t word = below(UINT64_MAX);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    CHECK(write(ends[0], &word, 8) == 8 && read(ends[1], any_word(), 8) == 8);
    close(ends[0]), close(ends[1]);
}

/* The disk's controller writes the page, where the file system allows direct reads. */
static void read_directly(void) {
    int file = open(program, O_RDONLY | O_DIRECT);
    if (file < 0) file = open(program, O_RDONLY);
    CHECK(read(file, any_page(), PAGE) == PAGE);
    close(file);
}

static void in_child(void (*work)(char *, uint64_t), char *address) {
    int status;
    uint64_t word = below(UINT64_MAX);
    if (fork() == 0) work(address, word), _exit(0);
    CHECK(wait(&status) > 0 && status == 0);
}

static void write_to_parent(char *address, uint64_t word) {
    CHECK(process_vm_writev(getppid(), &(struct iovec){&word, 8}, 1, &(struct iovec){address, 8}, 1, 0) == 8);
}

static void write_to_file_of_parent(char *address, uint64_t word) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/mem", getppid());
    CHECK(pwrite(open(path, O_WRONLY), &word, 8, (off_t)address) == 8);
}

static void write_to_own_copy(char *address, uint64_t word) { *(uint64_t *)address = word; }

/* This is how MPI libraries send large messages within a host. */
static void let_other_process_write(void) { in_child(write_to_parent, any_word()); }
static void let_debugger_write(void) { in_child(write_to_file_of_parent, any_word()); }
static void fork_and_store(void) { in_child(write_to_own_copy, any_word()), store(); }

/* The checksum then reads the pages, which brings them back as zeros with no write. */
static void discard_page(void) { CHECK(madvise(any_page(), PAGE, MADV_DONTNEED) == 0); }
static void discard_huge_page(void) { CHECK(madvise(any_huge_page(), HUGE, MADV_DONTNEED) == 0); }

static void free_lazily_and_store(void) {
    char *page = any_page();
    CHECK(madvise(page, PAGE, MADV_FREE) == 0);
    memset(page, below(256), PAGE);
}

static void protect_and_store(void) {
    char *page = any_page();
    CHECK(mprotect(page, PAGE, PROT_READ) == 0 && mprotect(page, PAGE, PROT_READ | PROT_WRITE) == 0);
    page[77] += 1;
}

static void collapse_and_store(void) {
    enum { COLLAPSE = 25 };
    char *start = areas[1] + below(AREA / HUGE) * HUGE;
    start[below(HUGE)] += 1;
    madvise(start, HUGE, COLLAPSE);
}

static void clear_soft_dirty_bits(void) {
    store();
    int file = open("/proc/self/clear_refs", O_WRONLY);
    CHECK(write(file, "4", 1) == 1);
    close(file);
}

static void map_anew(void) {
    char *area = areas[below(2)];
    map(area, AREA);
    fill(area, AREA);
}

/* The kernel moves whole page tables, and so no page is written. */
static void swap_areas(void) {
    move(areas[0], elsewhere, AREA);
    move(areas[1], areas[0], AREA);
    move(elsewhere, areas[1], AREA);
}

static void (*const ways[])(void) = {
    store, read_from_socket, read_directly, let_other_process_write, let_debugger_write, fork_and_store,
    discard_page, discard_huge_page, free_lazily_and_store, protect_and_store, collapse_and_store,
};
enum { WAYS = sizeof ways / sizeof *ways };

/* After one of these, tracking takes two checkpoints to begin again. */
static void (*const drastic_ways[])(void) = {swap_areas, clear_soft_dirty_bits, map_anew};

/* The last step puts the first area's head in place of its tail, which splits the mapping. */
static void move_within_area(void) {
    move(areas[0], areas[0] + AREA - HUGE, HUGE);
    map(areas[0], HUGE);
}

static uint64_t checksum(void) {
    uint64_t sum = 0;
    for (int area = 0; area < 2; area++) {
        for (size_t at = 0; at < AREA; at += 8) sum = sum * 31 + *(uint64_t *)(areas[area] + at);
    }
    return sum;
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    program = arguments[0];
    uint64_t seed = state = atol(arguments[1]), steps = atol(arguments[2]), next_way = 0;
    for (int area = 0; area < 2; area++) map(areas[area], AREA), fill(areas[area], AREA);
    for (uint64_t step = 0; step <= steps; step++) {
        while (!gate_allows(step)) nap(2000);
        if (step == steps) {
            move_within_area();
        } else if (step > 0 && step % 4 == 0) {
            drastic_ways[(seed + step / 4) % 3]();
        } else if (step % 4 > 1) {
            for (int turn = 0; turn < 4; turn++) ways[next_way++ % WAYS]();
            ways[below(WAYS)]();
        }
        printf("step %lu sum %lx\n", step, checksum());
        fflush(stdout);
    }
    while (!gate_allows(steps + 1)) nap(2000);
}
