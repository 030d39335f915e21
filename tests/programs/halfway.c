/* Holds large blocking transfers halfway until the gate opens, and checks that each call then returns
 * its whole length, with the right bytes. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include "gate.h"

enum { BYTES = 4 << 20, PART = 1 << 20, WRITE = 0, WRITEV, SEND, SENDMSG, WAYS };

static char source[BYTES], sink[WAYS][BYTES];
static int ends[WAYS][2];

static void check(int right, const char *what, long way) {
    if (!right) fprintf(stderr, "%s, way %ld\n", what, way), _exit(3);
}

static void *send_all(void *argument) {
    long way = (long)argument;
    int fd = ends[way][1];
    struct iovec parts[] = {{source, 100}, {source + 100, 2 * PART}, {source + 100 + 2 * PART, 2 * PART - 100}};
    ssize_t sent = way == WRITE    ? write(fd, source, BYTES)
                   : way == WRITEV ? writev(fd, parts, 3)
                   : way == SEND   ? send(fd, source, BYTES, 0)
                                   : sendmsg(fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 3}, 0);
    check(sent == BYTES, "short write", way);
    return NULL;
}

static void *receive_all(void *fd) {
    char bytes[8];
    check(recv((long)fd, bytes, 8, MSG_WAITALL) == 8 && memcmp(bytes, "halfdone", 8) == 0, "short read", 0);
    return NULL;
}

static void take(long way, size_t from, size_t to) {
    for (ssize_t got; from < to; from += got) check((got = read(ends[way][0], sink[way] + from, to - from)) > 0, "end", way);
}

int main(void) {
    pthread_t threads[WAYS + 1];
    int pair[2], idle[2];
    check(pipe(idle) == 0, "pipe", 0);
    int idle_size = fcntl(idle[0], F_GETPIPE_SZ);
    setlinebuf(stdout);
    for (size_t i = 0; i < BYTES; i++) source[i] = mix(i) >> 56;
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    check(write(pair[1], "half", 4) == 4, "write", 0);
    pthread_create(&threads[WAYS], NULL, receive_all, (void *)(long)pair[0]);
    for (long way = 0; way < WAYS; way++) {
        check((way < SEND ? pipe(ends[way]) : socketpair(AF_UNIX, SOCK_STREAM, 0, ends[way])) == 0, "open", way);
        pthread_create(&threads[way], NULL, send_all, (void *)way);
    }
    for (int part = 0; part < BYTES / PART; part++) {
        while (!gate_allows(part)) nap(1000);
        for (long way = 0; way < WAYS; way++) take(way, part * PART, (part + 1) * PART);
        printf("step %d done\n", part);
    }
    check(write(pair[1], "done", 4) == 4, "write", 0);
    for (long way = 0; way <= WAYS; way++) pthread_join(threads[way], NULL);
    for (long way = 0; way < WAYS; way++) check(memcmp(source, sink[way], BYTES) == 0, "wrong bytes", way);
    check(fcntl(idle[0], F_GETPIPE_SZ) == idle_size, "a pipe has changed its size", 0);
    puts("all whole");
}
