/* Starts and ends children and threads in every way until the gate opens, and checks how each ends. */
#define _GNU_SOURCE
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/wait.h>

#include "gate.h"

static void *same(void *argument) { return argument; }

static void *end_all(void *code) { _exit((int)(long)code); }

/* Returns a child that will exit with status 7. */
static pid_t start(long turn) {
    char *arguments[] = {"/bin/sh", "-c", "exit 7", NULL};
    pid_t child = -1;
    switch (turn % 5) {
    case 0:
        if ((child = fork()) == 0) _exit(7);
        break;
    case 1:
        if ((child = vfork()) == 0) execv(arguments[0], arguments), _exit(1);
        break;
    case 2:
        posix_spawn(&child, arguments[0], NULL, NULL, arguments, environ);
        break;
    case 3: /* One thread ends the process under another. */
        if ((child = fork()) == 0) pthread_create(&(pthread_t){0}, NULL, end_all, (void *)7), pause();
        break;
    case 4: /* It leaves an orphan. */
        if ((child = fork()) == 0) {
            if (fork() == 0) nap(200);
            _exit(7);
        }
    }
    return child;
}

int main(void) {
    setlinebuf(stdout);
    puts("start");
    for (long turn = 0; !gate_allows(1) || turn % 100; turn++) {
        pthread_t thread;
        void *result = NULL;
        int status = 0;
        pid_t child = start(turn);
        pthread_create(&thread, NULL, same, (void *)turn);
        pthread_join(thread, &result);
        if (waitpid(child, &status, WUNTRACED) != child || status != 7 << 8 || result != (void *)turn) {
            fprintf(stderr, "turn %ld: child %d ended with %#x\n", turn, child, status);
            return 3;
        }
    }
    puts("all reaped");
}
