#include "control/join.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "control/exchange.h"

static ddp_status meet(meeting *plan, waiter *wait, int memory_fd, job_member *members) {
    ddp_status status = DDP_OK;
    if (plan->way == MEET_AT_ADDRESS) {
        status = address_look_up(&plan->address, wait, &plan->endpoints);
        if (status != DDP_OK) return status;
    }
    status = plan->self.rank == 0 ? exchange_as_root(plan, wait, memory_fd, members)
                                  : exchange_as_member(plan, wait, memory_fd, members);
    if (status != DDP_OK) return status;
    log_write(DDP_LOG_DEBUG, "rank %d of %d joined through %s in %.1f ms.", plan->self.rank,
              plan->self.size, plan->place, (clock_now() - wait->started) * 1e3);
    return DDP_OK;
}

ddp_status job_join(const ddp_comm_options *options, const settings *config, int memory_fd,
                    job *joined) {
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
    if (self->size > 1) status = meet(&plan, &wait, memory_fd, members);
    if (status == DDP_OK) {
        *joined = (job){.rank = self->rank, .size = self->size, .members = members};
        return DDP_OK;
    }
    for (int rank = 0; rank < self->size; rank++) {
        if (members[rank].memory_fd >= 0) close(members[rank].memory_fd);
    }
    free(members);
    return status;
}
