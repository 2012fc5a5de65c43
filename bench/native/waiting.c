/* Rank 1 comes to an allreduce a second late. Rank 0 prints, for each way of waiting, the share of
 * a core that all its threads used meanwhile. */
#include <semaphore.h>
#include <time.h>

#include "require.h"
#include "seconds.h"

typedef enum { BLOCKING, HANDLE, CALLBACK, WAY_COUNT } waiting_way;

static void post(void *semaphore, ddp_status status) {
    require_ok(status);
    sem_post(semaphore);
}

static void allreduce(ddp_comm *comm, waiting_way way, sem_t *completed) {
    float value = 1;
    ddp_work *work = NULL;
    require_ok(ddp_allreduce(comm, &value, &value, 1, DDP_FLOAT32, DDP_SUM, NULL,
                             way == BLOCKING ? NULL : &work));
    if (way == HANDLE) require_ok(ddp_work_wait(work, -1));
    if (way == CALLBACK) {
        require_ok(ddp_work_on_complete(work, post, completed));
        sem_wait(completed);
    }
    require_ok(ddp_work_release(work));
}

int main(void) {
    static const char *const names[] = {"blocking", "handle", "callback"};
    sem_t completed;
    sem_init(&completed, 0, 0);
    ddp_comm *comm = NULL;
    require_ok(ddp_comm_create(NULL, &comm));
    for (waiting_way way = BLOCKING; way < WAY_COUNT; way++) {
        require_ok(ddp_barrier(comm, NULL, NULL));
        double wall = seconds_on(CLOCK_MONOTONIC), cpu = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
        if (ddp_comm_rank(comm) == 1) nanosleep(&(struct timespec){.tv_sec = 1}, NULL);
        allreduce(comm, way, &completed);
        cpu = seconds_on(CLOCK_PROCESS_CPUTIME_ID) - cpu;
        wall = seconds_on(CLOCK_MONOTONIC) - wall;
        if (ddp_comm_rank(comm) == 0) printf("%s %.6f\n", names[way], cpu / wall);
    }
    require_ok(ddp_comm_destroy(comm));
    return 0;
}
