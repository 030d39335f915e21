/* Preloaded, this lets Open MPI use libfabric's shm provider, by taking FI_REMOTE_COMM out of what it asks for. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>

struct hints {
    void *next;
    uint64_t capabilities;
};

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, struct hints *hints, void *found) {
    if (hints) hints->capabilities &= ~(1ull << 52);
    typeof(&fi_getinfo) real = dlsym(RTLD_NEXT, "fi_getinfo");
    return real(version, node, service, flags, hints, found);
}
