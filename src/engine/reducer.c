#include "engine/reducer.h"

#include <stdlib.h>

bool reducer_init(reducer *self, const kernel_set *kernels, int size) {
    size_t length = (size_t)size + 1; /* two at least, to combine a pair */
    *self = (reducer){.kernels = kernels,
                      .sources = (const void **)calloc(length, sizeof *self->sources),
                      .targets = (void **)calloc(length, sizeof *self->targets),
                      .multipliers = calloc(length, sizeof *self->multipliers)};
    return self->sources && self->targets && self->multipliers;
}

void reducer_free(reducer *self) {
    free((void *)self->sources);
    free((void *)self->targets);
    free(self->multipliers);
}

void reducer_run(reducer *self, const collective *call, reduce_order how) {
    ddp_dtype dtype = call->signature.dtype;
    reduce_task task = {.dtype = dtype,
                        .op = how.op,
                        .count = how.bytes >> __builtin_ctzl(dtype_size(dtype)),
                        .source_count = how.source_count,
                        .target_count = how.target_count,
                        .sources = self->sources,
                        .targets = self->targets,
                        .divisor = how.divisor};
    reduce_stats ignored = {0};
    if (how.is_weighted) {
        task.multipliers = self->multipliers;
        task.stats = how.counts_stats ? &call->fused->stats : &ignored;
        task.source_count = 0;
        for (int i = 0; i < how.source_count; i++) {
            if (self->multipliers[i] == 0) continue;
            self->multipliers[task.source_count] = self->multipliers[i];
            self->sources[task.source_count++] = self->sources[i];
        }
    }
    if (task.source_count > 0) {
        kernels_reduce(self->kernels, &task);
    } else {
        for (int i = 0; i < how.target_count; i++) memset(self->targets[i], 0, how.bytes);
    }
    self->traffic->bytes_read += how.bytes * (size_t)task.source_count;
    self->traffic->bytes_written += how.bytes * (size_t)how.target_count;
}

void reducer_run_all(reducer *self, const collective *call, int size, size_t bytes,
                     int target_count, bool counts_stats) {
    if (call->fused) {
        memcpy(self->multipliers, call->fused->multipliers, (size_t)size * sizeof(double));
    }
    reducer_run(self, call,
                (reduce_order){.bytes = bytes,
                               .source_count = size,
                               .target_count = target_count,
                               .op = call->signature.op,
                               .is_weighted = call->fused != NULL,
                               .counts_stats = counts_stats});
}

void reducer_assemble(reducer *self, const collective *call, int rank, int size) {
    if (collective_shape_of(call)->reduces) {
        self->targets[0] = call->out;
        bool counts_stats = rank == 0 || collective_shape_of(call)->deals;
        if (call->bytes) reducer_run_all(self, call, size, call->bytes, 1, counts_stats);
        return;
    }
    for (int from = 0; from < size; from++) {
        span block = collective_incoming(call, from);
        if (!collective_sends(call, from) || block.bytes == 0) continue;
        reducer_copy(self, (char *)call->out + block.offset, self->sources[from], block.bytes);
    }
}
