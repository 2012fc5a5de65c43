#include "link/team.h"

#include <errno.h>
#include <stdlib.h>

#include "base/status.h"

enum { ARRAYS = 6 };

/* A counting sort. `numbers` is zeroed, with an entry for each rank of the job. */
static void find_hosts(team *self, int32_t *arrays, int32_t *numbers) {
    size_t length = (size_t)self->size + 1;
    int32_t *host_of = arrays;
    int32_t *by_host = arrays + length;
    int32_t *position = arrays + 2 * length;
    int32_t *start = arrays + 3 * length;
    topology hosts = {0, self->size, 0, host_of, by_host, position, start};
    for (int rank = 0; rank < self->size; rank++) {
        int32_t *number = &numbers[self->job->members[self->job_ranks[rank]].host_id];
        if (*number == 0) *number = ++hosts.host_count;
        host_of[rank] = *number - 1;
        position[rank] = start[*number]++;
    }
    for (int host = 0; host < hosts.host_count; host++) {
        if (start[host + 1] < hosts.fewest) hosts.fewest = start[host + 1];
        if (start[host + 1] > hosts.most) hosts.most = start[host + 1];
        start[host + 1] += start[host];
    }
    for (int rank = 0; rank < self->size; rank++) {
        position[rank] += start[host_of[rank]];
        by_host[position[rank]] = rank;
    }
    self->hosts = hosts;
}

ddp_status team_init(team *self, const job *joined, const int32_t *job_ranks, int32_t size) {
    size_t length = (size_t)size + 1;
    *self = (team){.job = joined, .size = size};
    self->job_ranks = calloc(ARRAYS * length, sizeof *self->job_ranks);
    int32_t *numbers = calloc((size_t)joined->size, sizeof *numbers);
    if (!self->job_ranks || !numbers) {
        free(numbers);
        team_free(self);
        return status_fail_errno(ENOMEM, "Cannot list the ranks of a communicator");
    }
    int32_t *counting = self->job_ranks + length;
    for (int rank = 0; rank <= size; rank++) counting[rank] = rank;
    for (int rank = 0; rank < size; rank++) {
        self->job_ranks[rank] = job_ranks ? job_ranks[rank] : rank;
        if (self->job_ranks[rank] == joined->rank) self->rank = rank;
    }
    self->flat = (topology){size, 1, 1, counting, counting, counting, counting};
    find_hosts(self, counting + length, numbers);
    free(numbers);
    return DDP_OK;
}

void team_free(team *self) {
    free(self->job_ranks);
    self->job_ranks = NULL;
}
