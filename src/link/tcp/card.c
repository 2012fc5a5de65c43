#include "link/tcp/card.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "base/numbers.h"
#include "base/status.h"
#include "control/network.h"

static bool has_address(const tcp_card *self, ip_address ip) {
    for (int i = 0; i < self->address_count; i++) {
        if (ip_equal(self->addresses[i], ip)) return true;
    }
    return false;
}

ddp_status tcp_card_make(const network_choice *network, tcp_card *made) {
    *made = (tcp_card){.format = TCP_FORMAT};
    if (getrandom(&made->key, sizeof made->key, 0) != sizeof made->key)
        return status_fail_errno(errno, "Cannot draw a key for the link between hosts");
    own_addresses own;
    ddp_status status = own_addresses_read(&own);
    if (status != DDP_OK) return status;
    for (int i = 0; i < own.count && made->address_count < TCP_MOST_ADDRESSES; i++) {
        if (network_includes(network, &own.at[i]) && !has_address(made, own.at[i].ip))
            made->addresses[made->address_count++] = own.at[i].ip;
    }
    free(own.at);
    if (made->address_count > 0) return DDP_OK;
    return status_fail(DDP_ERROR_SYSTEM,
                       "The interface %s has no %s address. Name another in LIBDDP_INTERFACE.",
                       network->interfaces, network->is_ipv6 ? "IPv6" : "IPv4");
}

size_t tcp_card_bytes(const tcp_card *self) {
    return offsetof(tcp_card, addresses) + self->address_count * sizeof(ip_address);
}

tcp_card tcp_card_of(const job_member *member) {
    tcp_card card = {0};
    if (member->address)
        memcpy(&card, member->address, size_min(member->address_bytes, sizeof card));
    return card;
}

ddp_status tcp_cards_check(const job *joined) {
    for (int rank = 0; rank < joined->size; rank++) {
        const job_member *member = &joined->members[rank];
        tcp_card card = tcp_card_of(member);
        bool is_whole = card.format == TCP_FORMAT && card.address_count > 0 &&
                        card.address_count <= TCP_MOST_ADDRESSES &&
                        tcp_card_bytes(&card) <= member->address_bytes;
        if (!is_whole && rank != joined->rank) return network_fail_for_address(joined, rank);
    }
    return DDP_OK;
}

static int common_bits(ip_address one, ip_address other) {
    for (size_t i = 0; i < sizeof one.bytes; i++) {
        unsigned differing = one.bytes[i] ^ other.bytes[i];
        if (differing) return 8 * (int)i + __builtin_clz(differing) - 24;
    }
    return 8 * sizeof one.bytes;
}

static int nearness(ip_address theirs, const tcp_card *own) {
    int most = 0;
    for (int i = 0; i < own->address_count; i++) {
        int bits = common_bits(theirs, own->addresses[i]);
        if (bits > most) most = bits;
    }
    return most;
}

void tcp_card_sort(tcp_card *theirs, const tcp_card *own) {
    ip_address *all = theirs->addresses;
    for (int next = 1; next < theirs->address_count; next++) {
        ip_address moving = all[next];
        int place = next;
        for (; place > 0 && nearness(all[place - 1], own) < nearness(moving, own); place--)
            all[place] = all[place - 1];
        all[place] = moving;
    }
}
