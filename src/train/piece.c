#include "train/piece.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/dtype.h"
#include "base/machine.h"
#include "base/numbers.h"
#include "base/status.h"
#include "kernels/transform.h"
#include "link/shm/arena_file.h"

static size_t array_bytes(const optimizer_piece *self) {
    return self->count * dtype_size(state_dtype(self->dtype));
}

static bool has_master(const optimizer_piece *self) {
    return state_dtype(self->dtype) != self->dtype;
}

static ddp_status reserve(optimizer_piece *self, piece_array which, bool is_needed) {
    size_t bytes = array_bytes(self);
    if (!is_needed || bytes == 0 || self->arrays[which]) return DDP_OK;
    bool is_large = bytes >= 8 * ARENA_HUGE_PAGE;
    /* An allocation is granted beyond what there is, and filling it would get a process killed. */
    int error = is_large && bytes > machine_memory_available() ? ENOMEM : 0;
    void *data = NULL;
    if (!error) error = posix_memalign(&data, is_large ? ARENA_HUGE_PAGE : CACHE_LINE, bytes);
    if (error)
        return status_fail_errno(error, "Cannot allocate %zu bytes for the optimizer", bytes);
    if (is_large) madvise(data, bytes / ARENA_HUGE_PAGE * ARENA_HUGE_PAGE, MADV_HUGEPAGE);
    self->arrays[which] = memset(data, 0, bytes);
    return DDP_OK;
}

static ddp_status reserve_all(optimizer_piece *self, bool master, bool first, bool second) {
    ddp_status status = reserve(self, PIECE_MASTER, master && has_master(self));
    if (status == DDP_OK) status = reserve(self, PIECE_FIRST_MOMENT, first);
    return status == DDP_OK ? reserve(self, PIECE_SECOND_MOMENT, second) : status;
}

ddp_status piece_reserve(optimizer_piece *self, const ddp_optimizer *group) {
    return reserve_all(self, true, optimizer_has_first_moment(group),
                       optimizer_has_second_moment(group));
}

ddp_status piece_reserve_state(optimizer_piece *self, const ddp_optimizer_state *state) {
    return reserve_all(self, state->master, state->first_moment, state->second_moment);
}

void piece_update(optimizer_piece *self, const kernel_set *kernels, const ddp_optimizer *group,
                  gradient_treatment treatment) {
    kernels_update(kernels, &(optimizer_task){.group = group,
                                              .number = ++self->updates,
                                              .starts_momentum = !self->has_momentum,
                                              .dtype = self->dtype,
                                              .count = self->count,
                                              .gradient = self->gradient,
                                              .treatment = treatment,
                                              .parameter = self->parameter,
                                              .master = self->arrays[PIECE_MASTER],
                                              .first_moment = self->arrays[PIECE_FIRST_MOMENT],
                                              .second_moment = self->arrays[PIECE_SECOND_MOMENT]});
    if (optimizer_has_first_moment(group)) self->has_momentum = true;
}

void piece_read(optimizer_piece *self, const kernel_set *kernels, piece_array which, void *out) {
    if (self->count == 0) return;
    void *own = self->arrays[which];
    if (which == PIECE_MASTER && !own) {
        kernels_convert(kernels, self->dtype, self->parameter, state_dtype(self->dtype), out,
                        self->count, 1);
    } else if (own) {
        if (which == PIECE_MASTER)
            kernels_follow_parameter(kernels, self->dtype, self->parameter, own, self->count);
        memcpy(out, own, array_bytes(self));
    } else {
        memset(out, 0, array_bytes(self));
    }
}

void piece_load(optimizer_piece *self, const kernel_set *kernels,
                const ddp_optimizer_state *state) {
    self->updates = state->updates;
    self->has_momentum = state->first_moment != NULL;
    if (self->count == 0) return;
    if (state->master) {
        kernels_convert(kernels, state_dtype(self->dtype), state->master, self->dtype,
                        self->parameter, self->count, 1);
    }
    for (piece_array which = 0; which < PIECE_ARRAYS; which++) {
        const void *given = state_array(state, which);
        if (given && self->arrays[which]) {
            memcpy(self->arrays[which], given, array_bytes(self));
        } else if (!given) {
            free(self->arrays[which]);
            self->arrays[which] = NULL;
        }
    }
}

size_t piece_state_bytes(const optimizer_piece *self) {
    size_t bytes = 0;
    for (piece_array which = 0; which < PIECE_ARRAYS; which++)
        bytes += self->arrays[which] ? array_bytes(self) : 0;
    return bytes;
}

void piece_free(optimizer_piece *self) {
    for (piece_array which = 0; which < PIECE_ARRAYS; which++) free(self->arrays[which]);
    memset((void *)self->arrays, 0, sizeof self->arrays);
}
