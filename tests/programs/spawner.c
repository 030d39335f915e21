/* Spawns two ranks in each round, merges with them, checks a sum over all, and disconnects.
 *
 *   spawner STEPS [multiple | HOST | abort | missing]
 *
 * Rounds go on while the gate holds the steps back. Each step prints "step N done", and its children print their hosts. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

#include "gate.h"

enum { CHILDREN = 2, WORDS = 1 << 14 };

static void work_together(MPI_Comm *others, int is_child, uint64_t label) {
    static uint64_t mine[WORDS], sums[WORDS];
    MPI_Comm all;
    int rank, size;
    MPI_Intercomm_merge(*others, is_child, &all);
    MPI_Comm_rank(all, &rank);
    MPI_Comm_size(all, &size);
    for (int word = 0; word < WORDS; word++) mine[word] = mix(label + word) * (rank + 1);
    MPI_Allreduce(mine, sums, WORDS, MPI_UINT64_T, MPI_SUM, all);
    for (int word = 0; word < WORDS; word++)
        if (sums[word] != mix(label + word) * (size * (size + 1) / 2)) MPI_Abort(all, 3);
    MPI_Comm_free(&all);
    MPI_Comm_disconnect(others);
}

static void be_child(MPI_Comm parent, char **argv) {
    int rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (!strcmp(argv[2], "abort")) MPI_Abort(MPI_COMM_WORLD, 42);
    if (strcmp(argv[2], "quiet")) printf("child %d (%s) on %s\n", rank, argv[2], getenv("PMI_HOSTNAME"));
    work_together(&parent, 1, strtoull(argv[1], NULL, 10));
}

static void spawn(char *program, char *mode, uint64_t label, int is_step) {
    char number[32];
    snprintf(number, sizeof number, "%lu", (unsigned long)label);
    char *first[] = {number, is_step ? mode : "quiet", NULL}, *second[] = {number, is_step ? "second" : "quiet", NULL};
    MPI_Comm children;
    MPI_Info info;
    MPI_Info_create(&info);
    if (!strncmp(mode, "node", 4)) MPI_Info_set(info, "host", mode);
    if (!strcmp(mode, "multiple"))
        MPI_Comm_spawn_multiple(2, (char *[]){program, program}, (char **[]){first, second}, (int[]){1, CHILDREN - 1},
                                (MPI_Info[]){info, info}, 0, MPI_COMM_WORLD, &children, MPI_ERRCODES_IGNORE);
    else
        MPI_Comm_spawn(strcmp(mode, "missing") ? program : "./missing", first, CHILDREN, info, 0, MPI_COMM_WORLD, &children,
                       MPI_ERRCODES_IGNORE);
    MPI_Info_free(&info);
    work_together(&children, 0, label);
}

int main(int argc, char **argv) {
    MPI_Comm parent;
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_get_parent(&parent);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (parent != MPI_COMM_NULL) {
        be_child(parent, argv);
        return MPI_Finalize();
    }
    if (rank == 0) puts("start");
    for (uint64_t step = 1, label = 0; step <= strtoull(argv[1], NULL, 10); label++) {
        int is_step = gate_allows(step);
        MPI_Bcast(&is_step, 1, MPI_INT, 0, MPI_COMM_WORLD);
        spawn(argv[0], argc > 2 ? argv[2] : "plain", label, is_step);
        if (is_step && rank == 0) printf("step %lu done\n", (unsigned long)step);
        step += is_step;
    }
    return MPI_Finalize();
}
