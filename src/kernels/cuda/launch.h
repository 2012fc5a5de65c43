/* What the host and the kernels agree on: names, shapes and arguments. */
#ifndef DDP_KERNELS_CUDA_LAUNCH_H
#define DDP_KERNELS_CUDA_LAUNCH_H

#include "kernels/rules.h"

/* X(name, type of its one argument). The symbol is ddp_NAME. */
#define GPU_KERNELS(X)                                                                             \
    X(measure, transform_launch)                                                                   \
    X(scale, transform_launch)                                                                     \
    X(add, transform_launch)                                                                       \
    X(clamp, transform_launch)                                                                     \
    X(finish, finish_launch)                                                                       \
    X(move, segment_table)                                                                         \
    X(combine, combine_launch)                                                                     \
    X(compress, compress_launch)                                                                   \
    X(count_step, scaler_launch)

/* A buffer is cut into tiles, and block b takes tiles b, b + blocks, and so on. These numbers fix
 * the order of a sum, so none may depend on the device. */
enum {
    WARP_THREADS = 32,
    BLOCK_THREADS = 256,
    FINISH_THREADS = 1024,
    PACK_BYTES = 16,
    PACKS_PER_THREAD = 4,
    TILE_BYTES = BLOCK_THREADS * PACKS_PER_THREAD * PACK_BYTES, /* of the wider dtype */
    MOST_BLOCKS = 8192,
    TABLE_SEGMENTS = 128, /* as fit in the 4 KiB that every driver allows for arguments */
};

typedef struct segment_table {
    uint32_t count, tiles;
    uint32_t first_tiles[TABLE_SEGMENTS];
    uint8_t in_dtypes[TABLE_SEGMENTS], out_dtypes[TABLE_SEGMENTS];
    struct table_entry {
        const void *in;
        void *out;
        size_t count; /* for a move, of bytes */
    } entries[TABLE_SEGMENTS];
} segment_table;

/* The statistics of some values. Two add up by the sum of `squares` and the maximum of `peak`. */
typedef struct __attribute__((aligned(16))) tally {
    double squares;
    /* The bits of the largest magnitude as a float64, or if a value is not finite, the complement
     * of its segment's index: that is larger, and largest for the first such segment. */
    uint64_t peak;
} tally;

/* As in gpu_pass. */
typedef struct pass_operand {
    double value;
    const float *multiplier, *divisor;
    const ddp_device_statistics *guard;
    ddp_clip clip;
} pass_operand;

typedef struct transform_launch {
    pass_operand operand;
    tally *tallies;         /* one for each block, or null */
    uint32_t begun_tallies; /* so many hold an earlier launch's, and are added to */
    uint32_t first_segment;
    segment_table table;
} transform_launch;

typedef struct finish_launch {
    pass_operand operand;
    const tally *tallies;
    uint32_t count;
    const float *divisor;
    ddp_device_statistics *statistics;
} finish_launch;

typedef struct combine_launch {
    const ddp_device_statistics *parts;
    size_t count;
    const uint32_t *spoiled;
    ddp_device_statistics *total;
} combine_launch;

/* As in gpu_compression. */
typedef struct compress_launch {
    const float *in;
    void *wire;
    size_t count;
    ddp_dtype dtype;
    double factor;
    const float *scale;
    const void *residual;
    void *next_residual;
} compress_launch;

/* In pinned memory. */
typedef struct scaler_record {
    scaler_values values;
    /* The device fills in the next and then sets this, unless it is set; the host clears it. */
    uint32_t is_stuck;
    scaler_values stuck_values;
} scaler_record;

typedef struct scaler_launch {
    scaler_record *record;
    float *scale;
    const ddp_device_statistics *statistics;
} scaler_launch;

#endif
