/* A library to preload into a job with a hundred ranks for each processor. Open MPI waits by yielding
 * or by very short sleeps, so the ranks that wait would leave no time for those with work to do. */
#include "gate.h"

enum { SHORTEST_NAP = 50000 };

int usleep(useconds_t microseconds) {
    nap(microseconds < SHORTEST_NAP ? SHORTEST_NAP : microseconds);
    return 0;
}

int sched_yield(void) { return usleep(0); }
