#include "control/join.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "control/agent_store.h"
#include "control/exchange.h"

/* The ticket of this process's first join through torchrun's store. That store outlives a restart,
 * and restart counts can differ between hosts. But only the ranks of one generation share this. */
static _Atomic uint64_t lineage;

static ddp_status meet(meeting *plan, const exchange *task) {
    plan->launcher_job ^= lineage;
    waiter *wait = task->wait;
    ddp_status status = plan->uses_agent ? agent_store_open(plan, wait, &plan->agent) : DDP_OK;
    if (status == DDP_OK) {
        status = plan->self.rank == 0 ? exchange_as_root(task) : exchange_as_member(task);
    }
    agent_store_close(plan->agent);
    if (status != DDP_OK) return status;
    if (plan->uses_agent && !lineage) lineage = *task->ticket;
    log_write(DDP_LOG_DEBUG, "rank %d of %d joined through %s in %.1f ms.", plan->self.rank,
              plan->self.size, plan->place, (clock_now() - wait->started) * 1e3);
    return DDP_OK;
}

ddp_status job_join(const ddp_comm_options *options, const settings *config, int memory_fd,
                    const network_opener *opener, job *joined) {
    *joined = (job){0};
    meeting plan;
    ddp_status status = meeting_plan(options, config, &plan);
    if (status != DDP_OK) return status;

    const greeting *self = &plan.self;
    job_member *members = calloc((size_t)self->size, sizeof *members);
    if (!members) return status_fail_errno(ENOMEM, "Cannot join");
    for (int rank = 0; rank < self->size; rank++) members[rank].memory_fd = -1;
    members[self->rank].pid = self->pid;
    memcpy(members[self->rank].host, self->host, sizeof self->host);

    waiter wait = waiter_start(options, config);
    uint64_t ticket = 0;
    exchange task = {&plan, &wait, memory_fd, opener, members, &ticket};
    if (self->size > 1) status = meet(&plan, &task);
    for (job_member *next = members; next < members + self->size; next++) {
        bool is_kept = status == DDP_OK && next->host_id == members[self->rank].host_id;
        if (is_kept || next->memory_fd < 0) continue;
        close(next->memory_fd);
        next->memory_fd = -1;
    }
    job made = {.rank = self->rank, .size = self->size, .members = members};
    if (status == DDP_OK) {
        *joined = made;
    } else {
        job_free(&made);
    }
    return status;
}

void job_free(job *self) {
    for (int rank = 0; self->members && rank < self->size; rank++)
        free(self->members[rank].address);
    free(self->members);
    self->members = NULL;
}
