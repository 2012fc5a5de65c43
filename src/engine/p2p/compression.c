#include "engine/p2p/compression.h"

#include "kernels/transform.h"

typedef struct {
    const void *data;
    ddp_dtype dtype;
} typed;

static void run(channel *self, const piece *part, transform_op op, double factor, typed in,
                typed out, reduce_stats *stats) {
    size_t count = part->bytes / sizeof(float);
    kernels_transform(self->reducer.kernels, &(transform_task){.op = op,
                                                               .in_dtype = in.dtype,
                                                               .out_dtype = out.dtype,
                                                               .count = count,
                                                               .in = in.data,
                                                               .out = (void *)out.data,
                                                               .operand = factor,
                                                               .stats = stats});
    self->reducer.traffic->bytes_read += count * dtype_size(in.dtype);
    self->reducer.traffic->bytes_written += count * dtype_size(out.dtype);
}

void compression_pack(channel *self, const piece *part, char *values, char *packed) {
    const compression *how = self->call->fused->compression;
    const typed exact = {values, DDP_FLOAT32};
    const typed rounded = {packed, how->dtype};
    size_t place = (size_t)(part->in - how->origin) / 2;
    if (how->residual)
        run(self, part, TRANSFORM_ADD, 1, (typed){how->residual + place, DDP_BFLOAT16}, exact,
            NULL);
    run(self, part, TRANSFORM_SCALE, how->scale, exact, rounded, NULL);
    if (!how->residual) return;
    run(self, part, TRANSFORM_ADD, -how->reciprocal, rounded, exact, NULL);
    run(self, part, TRANSFORM_SCALE, 1, exact, (typed){how->next_residual + place, DDP_BFLOAT16},
        NULL);
}

void compression_add(channel *self, const piece *part, const char *packed, char *total) {
    const compression *how = self->call->fused->compression;
    run(self, part, TRANSFORM_ADD, how->reciprocal, (typed){packed, how->dtype},
        (typed){total, DDP_FLOAT32}, NULL);
}

void compression_unpack(channel *self, const piece *part, const char *packed, reduce_stats *stats) {
    const compression *how = self->call->fused->compression;
    run(self, part, TRANSFORM_SCALE, how->reciprocal, (typed){packed, how->dtype},
        (typed){part->out, DDP_FLOAT32}, stats);
}
