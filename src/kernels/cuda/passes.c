#include "kernels/cuda/passes.h"

#include "base/dtype.h"
#include "kernels/cuda/module.h"

/* A workspace is the address of MOST_BLOCKS tallies on the device. */
ddp_status gpu_workspace_create(gpu *self, gpu_workspace **created) {
    void *tallies = NULL;
    ddp_status status = gpu_allocate(self, MOST_BLOCKS * sizeof(tally), &tallies);
    *created = tallies;
    return status;
}

void gpu_workspace_destroy(gpu *self, gpu_workspace *workspace) { gpu_free(self, workspace); }

static size_t tiles_for(size_t bytes) { return (bytes + TILE_BYTES - 1) / TILE_BYTES; }
static unsigned blocks_for(size_t tiles) {
    return tiles < MOST_BLOCKS ? (unsigned)tiles : MOST_BLOCKS;
}

/* With as many of the segments as fit. */
static void fill_table(segment_table *table, const gpu_segment *segments, size_t count,
                       bool counts_bytes) {
    table->count = count < TABLE_SEGMENTS ? (uint32_t)count : TABLE_SEGMENTS;
    table->tiles = 0;
    for (uint32_t i = 0; i < table->count; i++) {
        const gpu_segment *each = &segments[i];
        size_t in_size = dtype_size(each->in_dtype);
        size_t out_size = dtype_size(each->out_dtype);
        size_t bytes = each->count * (in_size > out_size ? in_size : out_size);
        table->first_tiles[i] = table->tiles;
        table->in_dtypes[i] = (uint8_t)each->in_dtype;
        table->out_dtypes[i] = (uint8_t)each->out_dtype;
        table->entries[i] =
            (struct table_entry){each->in, each->out, counts_bytes ? bytes : each->count};
        table->tiles += (uint32_t)tiles_for(bytes);
    }
}

static kernel_id kernel_for(const gpu_pass *pass) {
    static const kernel_id of_op[] = {[TRANSFORM_MEASURE] = KERNEL_measure,
                                      [TRANSFORM_SCALE] = KERNEL_scale,
                                      [TRANSFORM_ADD] = KERNEL_add,
                                      [TRANSFORM_CLAMP] = KERNEL_clamp};
    if (!pass->clip) return of_op[pass->op];
    return pass->clip == DDP_CLIP_VALUE ? KERNEL_clamp : KERNEL_scale;
}

ddp_status gpu_transform(gpu *self, const gpu_pass *pass, const gpu_segment *segments, size_t count,
                         gpu_stream stream) {
    const kernel_id kernel = kernel_for(pass);
    if (kernel == KERNEL_measure && !pass->statistics) return DDP_OK;
    transform_launch launch = {
        .operand = {pass->operand, pass->multiplier, pass->divisor, pass->guard, pass->clip},
        .tallies = pass->statistics ? (tally *)pass->workspace : NULL};
    for (size_t first = 0; first < count; first += TABLE_SEGMENTS) {
        launch.first_segment = (uint32_t)first;
        fill_table(&launch.table, segments + first, count - first, false);
        unsigned blocks = blocks_for(launch.table.tiles);
        if (blocks == 0) continue;
        ddp_status status = module_launch(self, kernel, blocks, BLOCK_THREADS, &launch, stream);
        if (status != DDP_OK) return status;
        if (blocks > launch.begun_tallies) launch.begun_tallies = blocks;
    }
    if (!pass->statistics) return DDP_OK;
    const finish_launch finish = {launch.operand, launch.tallies, launch.begun_tallies,
                                  pass->statistics_divisor, pass->statistics};
    return module_launch(self, KERNEL_finish, 1, FINISH_THREADS, &finish, stream);
}

ddp_status gpu_move(gpu *self, const gpu_segment *segments, size_t count, gpu_stream stream) {
    segment_table table = {0};
    ddp_status status = DDP_OK;
    for (size_t first = 0; status == DDP_OK && first < count; first += TABLE_SEGMENTS) {
        fill_table(&table, segments + first, count - first, true);
        unsigned blocks = blocks_for(table.tiles);
        if (blocks > 0)
            status = module_launch(self, KERNEL_move, blocks, BLOCK_THREADS, &table, stream);
    }
    return status;
}

ddp_status gpu_combine_statistics(gpu *self, const ddp_device_statistics *parts, size_t count,
                                  const uint32_t *spoiled, ddp_device_statistics *total,
                                  gpu_stream stream) {
    const combine_launch launch = {parts, count, spoiled, total};
    return module_launch(self, KERNEL_combine, 1, 1, &launch, stream);
}

ddp_status gpu_compress(gpu *self, const gpu_compression *task, gpu_stream stream) {
    if (task->count == 0) return DDP_OK;
    const compress_launch launch = {task->in,     task->wire,  task->count,    task->dtype,
                                    task->factor, task->scale, task->residual, task->next_residual};
    unsigned blocks = blocks_for(tiles_for(task->count * sizeof *task->in));
    return module_launch(self, KERNEL_compress, blocks, BLOCK_THREADS, &launch, stream);
}

ddp_status gpu_count_step(gpu *self, scaler_record *record, float *scale,
                          const ddp_device_statistics *statistics, gpu_stream stream) {
    const scaler_launch launch = {record, scale, statistics};
    return module_launch(self, KERNEL_count_step, 1, 1, &launch, stream);
}
