/* The ranks compare their devices, and connect them through NCCL if it can serve them all. */
#include <errno.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/text.h"
#include "comm/comm.h"
#include "comm/device/flight.h"
#include "comm/device/launch.h"
#include "comm/queue.h"
#include "engine/nccl/library.h"

typedef struct {
    uint64_t identity; /* equal where NCCL would see one GPU twice */
    int32_t nccl_version;
    int32_t rank;
} device_card;

static collective purpose_of_attaching(void) {
    collective call = {.signature.flags = SIGNATURE_DEVICE};
    collective_set_purpose(&call, "attachment of the GPUs");
    return call;
}

static uint64_t identify(const gpu *device) {
    const char *host = getenv("NCCL_HOSTID");
    return hash_text(hash_bytes(HASH_START, gpu_uuid(device), GPU_UUID_BYTES), host ? host : "");
}

static int compare_cards(const void *first, const void *second) {
    const device_card *one = first;
    const device_card *other = second;
    if (one->identity != other->identity) return one->identity < other->identity ? -1 : 1;
    return one->rank < other->rank ? -1 : 1;
}

/* Reorders the cards. One of the ranks that are the reason says so in the log. */
static bool must_stage(const ddp_comm *comm, device_card *cards, const char *why_no_nccl) {
    static const char consequence[] =
        "so their GPUs' data is staged through the host, which is slow";
    for (int rank = 0; rank < comm->size; rank++) {
        if (cards[rank].nccl_version != 0) continue;
        if (rank == comm->rank && comm->size > 1) {
            log_write(DDP_LOG_WARNING, "Not all ranks have NCCL, %s. On rank %d: %s", consequence,
                      rank, why_no_nccl);
        }
        return true;
    }
    qsort(cards, (size_t)comm->size, sizeof *cards, compare_cards);
    for (int i = 1; i < comm->size; i++) {
        if (cards[i].identity != cards[i - 1].identity) continue;
        if (cards[i].rank == comm->rank) {
            log_write(
                DDP_LOG_WARNING,
                "Ranks %d and %d share a GPU, which NCCL refuses, %s. Give each rank its own.",
                cards[i - 1].rank, cards[i].rank, consequence);
        }
        return true;
    }
    return false;
}

static ddp_status compare_versions(ddp_comm *comm, const device_card *cards, const char *function) {
    const device_card *odd = NULL;
    for (int i = 1; i < comm->size && !odd; i++) {
        if (cards[i].nccl_version != cards[0].nccl_version) odd = &cards[i];
    }
    if (!odd) return DDP_OK;
    const collective purpose = purpose_of_attaching();
    failure cause;
    context_lock(comm->context);
    failure_begin(&cause, DDP_ERROR_MISMATCH, odd->rank, &purpose, comm->order.completed);
    failure_append_rank(&cause, &comm->team, odd->rank);
    failure_append(&cause, " has NCCL %s, but ", nccl_version_text(odd->nccl_version).text);
    failure_append_rank(&cause, &comm->team, cards[0].rank);
    failure_append(&cause, " has %s. Install the same everywhere, or set LIBDDP_NCCL_LIBRARY.",
                   nccl_version_text(cards[0].nccl_version).text);
    queue_fail_all_locked(comm, &cause);
    ddp_status status = comm_check_locked(comm, function);
    context_unlock(comm->context);
    return status;
}

static ddp_status share_id(ddp_comm *comm, nccl_id *id, const char *function) {
    if (comm->rank == 0) {
        ddp_status status = nccl_check(nccl.GetUniqueId(id), "open a port for the ranks");
        if (status != DDP_OK) return comm_fail_locally(comm, status, function);
    }
    submission asked = {.call = purpose_of_attaching()};
    collective *call = &asked.call;
    call->signature.kind = COLLECTIVE_BROADCAST;
    call->signature.dtype = DDP_UINT8;
    call->signature.count = call->bytes = sizeof *id;
    call->in = call->out = id;
    return comm_run(comm, &asked, function, NULL);
}

static ddp_status connect_nccl(attachment *self, const char *function) {
    ddp_comm *comm = self->comm;
    nccl_comm *made = NULL;
    nccl_id id = {{0}};
    ddp_status status = nccl_comm_create(self->gpu, comm->rank, comm->size, &made);
    if (status != DDP_OK) return comm_fail_locally(comm, status, function);
    context_lock(comm->context);
    self->nccl = made;
    context_unlock(comm->context);
    status = share_id(comm, &id, function);
    if (status != DDP_OK) return status;

    const collective purpose = purpose_of_attaching();
    const launcher caller = {self, function, .is_interruptible = true};
    flight *connecting = NULL;
    context_lock(comm->context);
    status = flight_start_locked(&caller, &purpose, -1, &connecting);
    context_unlock(comm->context);
    if (status != DDP_OK) return comm_fail_locally(comm, status, function);
    status = launch_take_turn(&caller, connecting);
    if (status == DDP_OK) {
        status = launch_await(&caller, connecting, nccl_comm_connect(made, &id));
        launch_end_turn(self->gpu, connecting);
    }
    context_lock(comm->context);
    flight_let_go_locked(connecting);
    context_unlock(comm->context);
    return status;
}

ddp_status attachment_connect(attachment *self, const char *function) {
    if (self->transport) return DDP_OK;
    ddp_comm *comm = self->comm;
    device_card own = {.identity = identify(self->gpu), .rank = comm->rank};
    char why_no_nccl[MESSAGE_CAPACITY] = "";
    ddp_status status = nccl_load(&own.nccl_version);
    if (status == DDP_ERROR_UNSUPPORTED) {
        text_copy(why_no_nccl, sizeof why_no_nccl, status_message());
        status = DDP_OK;
    }
    device_card *cards = calloc((size_t)comm->size, sizeof *cards);
    if (!cards) status = status_fail_errno(ENOMEM, "Cannot compare the ranks' devices");
    if (status != DDP_OK) {
        comm_refuse(comm, status_message());
        free(cards);
        return status;
    }
    const collective purpose = purpose_of_attaching();
    status = comm_exchange(comm, &purpose, &own, cards, sizeof own, function);
    bool uses_nccl = status == DDP_OK && !must_stage(comm, cards, why_no_nccl);
    if (uses_nccl) status = compare_versions(comm, cards, function);
    free(cards);
    if (uses_nccl && status == DDP_OK) status = connect_nccl(self, function);
    if (status != DDP_OK) return status;
    self->transport = uses_nccl ? "nccl" : "staged";
    log_write(DDP_LOG_DEBUG, "rank %d of %d attached GPU %d: %s", comm->rank, comm->size,
              gpu_index(self->gpu), self->transport);
    return DDP_OK;
}
