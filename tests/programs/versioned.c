/* A program and, with -DLIBRARY, its library, both built with some -DVERSION. Each step prints both
 * versions, each from another page of its file. */
#include "files.h"

#define TABLE {[0 ... (STEPS + 1) * PAGE - 1] = VERSION}

#ifdef LIBRARY
static const char table[] = TABLE;
static int calls = 100;

int library_version(int step) {
    CHECK(++calls == 100 + step);
    return *(const volatile char *)&table[step * PAGE];
}
#else
#include <dlfcn.h>

static const char table[] = TABLE;

int main(void) {
    int (*library_version)(int) = dlsym(dlopen("./libversioned.so", RTLD_NOW), "library_version");
    CHECK(library_version);
    for (int step = 1; step <= STEPS; step++) {
        wait_for_gate(step);
        printf("program %d, library %d\n", *(const volatile char *)&table[step * PAGE], library_version(step));
        report(step);
    }
}
#endif
