#include "packing.h"

#include <string.h>

/* A pack stays in the cache. A larger leaf is faster in a call of its own, through the ring. */
enum { PACK_BYTES = 256 << 10, MOST_LEAF_BYTES = 64 << 10 };

static size_t bytes_of(const leaf *each) {
    return (size_t)each->count * lib.ddp_dtype_size((ddp_dtype)each->dtype);
}

static bool is_packed(const leaf *each, int64_t dtype, size_t item_bytes) {
    return each->dtype == dtype && (size_t)each->count * item_bytes <= MOST_LEAF_BYTES;
}

/* Takes the leaves from *next on that fit into one pack, and moves *next past them. */
static ddp_status reduce_pack(call *self, ddp_op op, ddp_dtype dtype, size_t *next) {
    char *pack = self->team->pack;
    size_t item_bytes = lib.ddp_dtype_size(dtype);
    size_t first = *next;
    size_t filled = 0;
    for (; *next < self->leaf_count; ++*next) {
        if (!is_packed(&self->leaves[*next], dtype, item_bytes)) continue;
        size_t bytes = (size_t)self->leaves[*next].count * item_bytes;
        if (filled + bytes > PACK_BYTES) break;
        if (bytes) memcpy(pack + filled, call_operand(self, *next), bytes);
        filled += bytes;
    }
    ddp_status status = lib.ddp_allreduce(self->team->comm, pack, pack, filled / item_bytes, dtype,
                                          op, &self->options, NULL);
    for (size_t i = first; status == DDP_OK && i < *next; i++) {
        if (!is_packed(&self->leaves[i], dtype, item_bytes)) continue;
        size_t bytes = (size_t)self->leaves[i].count * item_bytes;
        if (bytes) memcpy(call_result(self, i), pack, bytes);
        pack += bytes;
    }
    return status;
}

ddp_status packing_allreduce(call *self, ddp_op op) {
    team *ranks = self->team;
    ddp_status status = DDP_OK;
    if (!ranks->pack)
        status = call_refuse(self, lib.ddp_mem_alloc(ranks->comm, PACK_BYTES, NULL, &ranks->pack));
    uint64_t packed_dtypes = 0;
    for (size_t i = 0; status == DDP_OK && i < self->leaf_count; i++) {
        const leaf *each = &self->leaves[i];
        ddp_dtype dtype = (ddp_dtype)each->dtype;
        if (bytes_of(each) > MOST_LEAF_BYTES) {
            status = lib.ddp_allreduce(ranks->comm, call_operand(self, i), call_result(self, i),
                                       (size_t)each->count, dtype, op, &self->options, NULL);
        } else if (!(packed_dtypes >> dtype & 1)) {
            packed_dtypes |= UINT64_C(1) << dtype;
            for (size_t next = i; status == DDP_OK && next < self->leaf_count;)
                status = reduce_pack(self, op, dtype, &next);
        }
    }
    return status;
}
