#include "link/ucx/address.h"

#include <inttypes.h>
#include <string.h>

#include "base/status.h"
#include "control/network.h"

ucx_card ucx_card_of(const job_member *member) {
    ucx_card card;
    memcpy(&card, member->address, sizeof card);
    return card;
}

static ddp_status check_member(const job *joined, int rank, const ucx_card *own) {
    const job_member *member = &joined->members[rank];
    if (!member->address || member->address_bytes <= sizeof *own ||
        ucx_card_of(member).format != own->format) {
        return network_fail_for_address(joined, rank);
    }
    ucx_card card = ucx_card_of(member);
    if (card.segment_bytes != own->segment_bytes) {
        return status_fail(DDP_ERROR_MISMATCH,
                           "UCX's TCP segments have %" PRIu64 " bytes on rank %d (%s), and %" PRIu64
                           " on rank %d. Give UCX_TCP_RX_SEG_SIZE one value on all ranks, or none.",
                           card.segment_bytes, rank, member->host, own->segment_bytes,
                           joined->rank);
    }
    return DDP_OK;
}

ddp_status ucx_cards_check(const job *joined, const ucx_card *own) {
    for (int rank = 0; rank < joined->size; rank++) {
        ddp_status status = rank == joined->rank ? DDP_OK : check_member(joined, rank, own);
        if (status != DDP_OK) return status;
    }
    return DDP_OK;
}
