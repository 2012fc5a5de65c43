/* Where the blocks of a call's buffers lie, and whether they may lie so. */
#include <errno.h>
#include <stdlib.h>

#include "api/call.h"
#include "api/checks.h"
#include "base/hash.h"
#include "comm/context.h"

/* A buffer as this rank uses it: no blocks at all, one, or one for each rank. */
typedef struct {
    const char *name;
    uintptr_t address;
    const span *blocks;
    int count;
    span own; /* the block that this rank gives itself */
} buffer;

static ddp_status check_present(buffer used, const char *function) {
    if (used.address || collective_extent(used.blocks, used.count) == 0) return DDP_OK;
    return status_fail(DDP_ERROR_ARGUMENT, "%s: %s is null, but count is not 0.", function,
                       used.name);
}

static bool overlaps(uintptr_t start, size_t bytes, uintptr_t other, size_t other_bytes) {
    return bytes && other_bytes && start < other + other_bytes && other < start + bytes;
}

static bool is_in_place(const collective *call, buffer in, buffer out) {
    return call->signature.kind != COLLECTIVE_ALLTOALL &&
           in.address + in.own.offset == out.address + out.own.offset;
}

static ddp_status refuse_overlap(const collective *call, buffer in, buffer out,
                                 const char *function) {
    if (call->signature.kind == COLLECTIVE_ALLTOALL) {
        return status_fail(DDP_ERROR_ARGUMENT, "%s: in and out overlap. Keep them apart.",
                           function);
    }
    bool deals = collective_shape_of(call)->deals;
    return status_fail(DDP_ERROR_ARGUMENT,
                       "%s: in and out overlap. Keep them apart, or let %s start %zu bytes into %s "
                       "to work in place.",
                       function, deals ? "out" : "in", deals ? in.own.offset : out.own.offset,
                       deals ? "in" : "out");
}

/* Equal blocks follow each other, so each buffer is checked as a whole. */
static ddp_status describe_equal(const ddp_comm *comm, const call_arguments *given,
                                 collective *call) {
    const collective_shape *shape = collective_shape_of(call);
    size_t size = shape->deals || shape->collects ? (size_t)comm->size : 1;
    size_t total = 0;
    ddp_status status = check_elements(given->count, given->dtype, size, given->function, &total);
    if (status != DDP_OK) return status;
    call->signature.count = given->count;
    call->bytes = given->count * dtype_size(given->dtype);

    const span whole_in = {
        0, collective_uses_in(call, comm->rank) ? (shape->deals ? total : call->bytes) : 0};
    const span whole_out = {
        0, collective_uses_out(call, comm->rank) ? (shape->collects ? total : call->bytes) : 0};
    const buffer in = {"in", (uintptr_t)call->in, &whole_in, 1,
                       collective_outgoing(call, comm->rank)};
    const buffer out = {"out", (uintptr_t)call->out, &whole_out, 1,
                        collective_incoming(call, comm->rank)};
    if (!in.address) status = check_present(in, given->function);
    if (status == DDP_OK && !out.address) status = check_present(out, given->function);
    if (status == DDP_OK && overlaps(in.address, whole_in.bytes, out.address, whole_out.bytes) &&
        !is_in_place(call, in, out)) {
        status = refuse_overlap(call, in, out, given->function);
    }
    return status;
}

static ddp_status read_blocks(const call_arguments *given, const block_list *from, int size,
                              span *blocks) {
    ddp_status status = check_not_null(from->counts, given->function, "counts");
    size_t element = dtype_size(given->dtype);
    size_t end = 0;
    size_t total = 0;
    for (int rank = 0; status == DDP_OK && rank < size; rank++) {
        span *block = &blocks[rank];
        *block = (span){.offset = end};
        status =
            check_elements(from->counts[rank], given->dtype, 1, given->function, &block->bytes);
        if (status != DDP_OK || block->bytes == 0) continue;
        total += block->bytes;
        if (total > PTRDIFF_MAX) {
            return status_fail(DDP_ERROR_ARGUMENT,
                               "%s: the counts add up to more than can be addressed.",
                               given->function);
        }
        if (from->offsets &&
            (__builtin_mul_overflow(from->offsets[rank], element, &block->offset) ||
             block->offset > PTRDIFF_MAX - block->bytes)) {
            return status_fail(DDP_ERROR_ARGUMENT,
                               "%s: offset %zu, for rank %d, is more than can be addressed.",
                               given->function, from->offsets[rank], rank);
        }
        end = block->offset + block->bytes;
    }
    return status;
}

static int compare_offsets(const void *first, const void *second) {
    size_t one = ((const span *)first)->offset;
    size_t other = ((const span *)second)->offset;
    return (one > other) - (one < other);
}

/* Those that are not empty, by their offsets. Returns how many they are. */
static int sort_blocks(buffer from, span *sorted) {
    int count = 0;
    bool is_sorted = true;
    for (int i = 0; i < from.count; i++) {
        if (from.blocks[i].bytes == 0) continue;
        is_sorted &= count == 0 || sorted[count - 1].offset <= from.blocks[i].offset;
        sorted[count++] = from.blocks[i];
    }
    if (!is_sorted) qsort(sorted, (size_t)count, sizeof *sorted, compare_offsets);
    return count;
}

/* `out` has sorted blocks that are apart. */
static bool hits_any(buffer out, uintptr_t start, size_t bytes) {
    int low = 0;
    for (int high = out.count; low < high;) {
        int middle = (low + high) / 2;
        if (out.address + out.blocks[middle].offset + out.blocks[middle].bytes <= start) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low < out.count &&
           overlaps(start, bytes, out.address + out.blocks[low].offset, out.blocks[low].bytes);
}

static ddp_status check_apart(const collective *call, int rank, buffer in, buffer out,
                              span *scratch, const char *function) {
    out.count = sort_blocks(out, scratch);
    out.blocks = scratch;
    for (int i = 1; i < out.count; i++) {
        if (scratch[i - 1].offset + scratch[i - 1].bytes <= scratch[i].offset) continue;
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: two blocks of out overlap. Check its counts and offsets.",
                           function);
    }
    for (int i = 0; i < in.count; i++) {
        bool is_own = !call->in_blocks || i == rank;
        if (is_own && is_in_place(call, in, out) && in.own.bytes == out.own.bytes) continue;
        if (hits_any(out, in.address + in.blocks[i].offset, in.blocks[i].bytes))
            return refuse_overlap(call, in, out, function);
    }
    return DDP_OK;
}

/* Counts that all ranks must give alike become part of the signature. */
static void sign_counts(collective *call, const size_t *counts, int size) {
    uint64_t hash = HASH_START;
    for (int rank = 0; rank < size; rank++) {
        call->signature.count += counts[rank];
        hash = hash_word(hash, counts[rank]);
    }
    call->signature.parts_hash = hash_fold(hash);
}

static ddp_status read_varied(const ddp_comm *comm, const call_arguments *given, collective *call,
                              span *spans) {
    const collective_shape *shape = collective_shape_of(call);
    ddp_status status = DDP_OK;
    if (shape->deals && collective_uses_in(call, comm->rank)) {
        call->in_blocks = spans;
        status = read_blocks(given, &given->varied->in, comm->size, spans);
    }
    if (status == DDP_OK && shape->collects && collective_uses_out(call, comm->rank)) {
        call->out_blocks = spans + comm->size;
        status = read_blocks(given, &given->varied->out, comm->size, spans + comm->size);
    }
    if (status != DDP_OK || (shape->deals && shape->collects)) return status;
    size_t count = given->count;
    if (!shape->root_sends && !shape->root_receives) {
        const size_t *counts = shape->deals ? given->varied->in.counts : given->varied->out.counts;
        sign_counts(call, counts, comm->size);
        count = counts[comm->rank];
    }
    return check_elements(count, given->dtype, 1, given->function, &call->bytes);
}

/* Not inlined, so that other calls need not set up its frame. */
__attribute__((noinline)) static ddp_status
describe_varied(ddp_comm *comm, const call_arguments *given, submission *asked) {
    collective *call = &asked->call;
    size_t size = (size_t)comm->size;
    span *spans = asked->storage = context_take_storage(comm->context, 3 * size * sizeof *spans);
    if (!spans) return status_fail_errno(ENOMEM, "Cannot copy the counts");
    ddp_status status = read_varied(comm, given, call, spans);
    if (status != DDP_OK) return status;

    const span single = {0, call->bytes};
    buffer in = {"in", (uintptr_t)call->in, &single, collective_uses_in(call, comm->rank), single};
    buffer out = {"out", (uintptr_t)call->out, &single, collective_uses_out(call, comm->rank),
                  single};
    if (call->in_blocks)
        in =
            (buffer){in.name, in.address, call->in_blocks, comm->size, call->in_blocks[comm->rank]};
    if (call->out_blocks)
        out = (buffer){out.name, out.address, call->out_blocks, comm->size,
                       call->out_blocks[comm->rank]};
    status = check_present(in, given->function);
    if (status == DDP_OK) status = check_present(out, given->function);
    if (status != DDP_OK) return status;
    return check_apart(call, comm->rank, in, out, spans + 2 * size, given->function);
}

ddp_status blocks_describe(ddp_comm *comm, const call_arguments *given, submission *asked) {
    return given->varied ? describe_varied(comm, given, asked)
                         : describe_equal(comm, given, &asked->call);
}
