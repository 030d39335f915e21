/* Optional calls by which a program steers its own checkpoints under ckpt.
 *
 * There is nothing to link (but -ldl before glibc 2.34). Under any other launcher, and under
 * --no-ckpoint, each call returns CKPT_UNAVAILABLE at once. None of them is collective, and none may
 * be made from a signal handler. ckpt.f90 and ckpt.py offer the same to Fortran and Python. */
#ifndef CKPT_H
#define CKPT_H

#include <dlfcn.h>
#include <string.h>

enum {
    CKPT_OK = 0,           /* Done. After ckpt_checkpoint: it is durable, and the job has gone on. */
    CKPT_RESTARTED = 1,    /* The job has been restarted from a checkpoint taken during this call. */
    CKPT_UNAVAILABLE = -1, /* The job does not run with checkpoints. */
    CKPT_FAILED = -2
};

static inline int ckpt_request_(int request) {
    int (*function)(int);
    /* A null handle is RTLD_DEFAULT, whose name needs _GNU_SOURCE. */
    void *address = dlsym(NULL, "ckpt_request_v1");
    if (!address) return CKPT_UNAVAILABLE;
    memcpy(&function, &address, sizeof function);
    return function(request);
}

/* Takes a checkpoint of the whole job, and waits for it. One rank's call is enough.
 * Fails at once if this process holds checkpoints off. */
static inline int ckpt_checkpoint(void) { return ckpt_request_(1); }

/* Holds the whole job's checkpoints off until the matching ckpt_release, or until this process ends.
 * Holds nest, and belong to the process rather than the thread. */
static inline int ckpt_hold(void) { return ckpt_request_(2); }

/* Ends the latest hold. Fails if there is none. */
static inline int ckpt_release(void) { return ckpt_request_(3); }

#endif
