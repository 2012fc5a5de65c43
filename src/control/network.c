#include "control/network.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"

/* In a list with commas. */
static bool is_listed(const char *list, const char *name) {
    size_t length = strlen(name);
    for (const char *at = strstr(list, name); at; at = strstr(at + 1, name)) {
        if ((at == list || at[-1] == ',') && (!at[length] || at[length] == ',')) return true;
    }
    return false;
}

static void add_name(char *list, size_t capacity, const char *name) {
    if (is_listed(list, name) || strlen(list) + 1 + strlen(name) >= capacity) return;
    text_append(list, capacity, *list ? ",%s" : "%s", name);
}

static ddp_status fail_unknown_interface(const own_addresses *own, const char *name) {
    char known[512] = "";
    for (const own_address *next = own->at; next < own->at + own->count; next++) {
        if (!ip_is_link_local(next->ip)) add_name(known, sizeof known, next->interface);
    }
    char shown[64];
    text_copy_printable(shown, sizeof shown, name);
    return status_fail(DDP_ERROR_SETTING,
                       "LIBDDP_INTERFACE is \"%s\", but no interface of that name is up and has an "
                       "address. Unset it, or name one of these: %s.",
                       shown, *known ? known : "(none)");
}

static int families_with(const own_addresses *own, ip_address ip) {
    const char *interface = own_addresses_interface(own, ip);
    return ip_family(ip) | (interface ? own_addresses_families(own, interface) : 0);
}

ddp_status network_complete_offer(const settings *config, const network_opener *opener,
                                  network_offer *offer) {
    offer->transport = config->transport;
    offer->has_rdma = opener && opener->has_rdma;
    bool is_named = *config->interface != '\0';
    offer->families = FAMILY_ANY;
    if (!is_named && offer->route_count == 0) return DDP_OK;
    own_addresses own;
    ddp_status status = own_addresses_read(&own);
    if (status != DDP_OK) return status;
    if (is_named) offer->families = own_addresses_families(&own, config->interface);
    if (!offer->families) status = fail_unknown_interface(&own, config->interface);
    for (route *next = offer->routes; next < offer->routes + offer->route_count; next++) {
        next->families = is_named ? offer->families : families_with(&own, next->ours);
    }
    free(own.at);
    return status;
}

/* The route to that address, or failing that the first. */
static const route *route_to(const network_offer *offer, ip_address theirs) {
    for (const route *next = offer->routes; next < offer->routes + offer->route_count; next++) {
        if (ip_equal(next->theirs, theirs)) return next;
    }
    return offer->routes;
}

static const own_address *find_shared(const own_addresses *own, const network_offer *offers,
                                      int size) {
    for (const own_address *next = own->at; next < own->at + own->count; next++) {
        bool reached_by_all = true;
        for (int rank = 0; rank < size && reached_by_all; rank++) {
            reached_by_all = offers[rank].route_count == 0 ||
                             ip_equal(route_to(&offers[rank], next->ip)->theirs, next->ip);
        }
        if (reached_by_all) return next;
    }
    return NULL;
}

static ddp_status decide_between_machines(const settings *config, const own_addresses *own,
                                          const network_offer *offers, int size,
                                          network_order *order) {
    const own_address *shared = find_shared(own, offers, size);
    if (shared) order->shared = shared->ip;
    char *names = order->root.interfaces;
    int possible = FAMILY_ANY;
    int proven = 0;
    for (int rank = 0; rank < size; rank++) {
        const network_offer *offer = &offers[rank];
        int before = possible;
        possible &= offer->families;
        if (offer->route_count > 0) {
            ip_address ours = shared ? shared->ip : offer->reached;
            const char *name = own_addresses_interface(own, ours);
            if (name && !ip_is_loopback(ours)) add_name(names, sizeof order->root.interfaces, name);
            if (!*config->interface) possible &= families_with(own, ours);
            possible &= route_to(offer, order->shared)->families;
            proven |= ip_family(ours);
        }
        if (possible) continue;
        return status_fail(DDP_ERROR_MISMATCH,
                           "The hosts have no IP version in common: rank %d cannot use %s, which "
                           "lower ranks need. Name interfaces of one network in LIBDDP_INTERFACE.",
                           rank, before == FAMILY_IPV6 ? "IPv6" : "IPv4");
    }
    if (!*names) add_name(names, sizeof order->root.interfaces, "lo");
    order->root.is_ipv6 = (possible & proven ? possible & proven : possible) == FAMILY_IPV6;
    return DDP_OK;
}

/* What any rank has set counts for all. */
static ddp_status choose_transport(const network_offer *offers, int size, bool *uses_ucx) {
    int chooser = -1;
    *uses_ucx = true;
    for (int rank = 0; rank < size; rank++) {
        *uses_ucx &= offers[rank].has_rdma;
        if (offers[rank].transport == TRANSPORT_AUTO) continue;
        if (chooser < 0) chooser = rank;
        if (offers[rank].transport == offers[chooser].transport) continue;
        return status_fail(DDP_ERROR_MISMATCH,
                           "LIBDDP_TRANSPORT is %s on rank %d, and %s on rank %d. Give it one "
                           "value on all ranks.",
                           transport_name(offers[chooser].transport), chooser,
                           transport_name(offers[rank].transport), rank);
    }
    if (chooser >= 0) *uses_ucx = offers[chooser].transport == TRANSPORT_UCX;
    return DDP_OK;
}

ddp_status network_decide(const settings *config, const network_offer *offers, int size,
                          network_order *order) {
    *order = (network_order){.is_one_machine = true};
    ddp_status status = choose_transport(offers, size, &order->root.uses_ucx);
    if (status != DDP_OK) return status;
    for (int rank = 0; rank < size; rank++) order->is_one_machine &= !offers[rank].route_count;
    if (order->is_one_machine) {
        add_name(order->root.interfaces, sizeof order->root.interfaces, "lo");
        return DDP_OK;
    }
    own_addresses own;
    status = own_addresses_read(&own);
    if (status == DDP_OK) status = decide_between_machines(config, &own, offers, size, order);
    free(own.at);
    return status;
}

static ddp_status follow_order(const settings *config, const network_offer *offer,
                               const network_order *order, network_choice *choice) {
    *choice = order->root;
    choice->is_one_machine = order->is_one_machine;
    if (order->is_one_machine) return DDP_OK;
    if (*config->interface) {
        text_copy(choice->interfaces, sizeof choice->interfaces, config->interface);
        return DDP_OK;
    }
    /* A rank that came over loopback is another user's, with the same interfaces as rank 0. */
    ip_address ours = route_to(offer, order->shared)->ours;
    if (offer->route_count == 0 || ip_is_loopback(ours)) return DDP_OK;

    own_addresses own;
    ddp_status status = own_addresses_read(&own);
    if (status != DDP_OK) return status;
    const char *name = own_addresses_interface(&own, ours);
    if (name) {
        text_copy(choice->interfaces, sizeof choice->interfaces, name);
    } else {
        status = status_fail(DDP_ERROR_SYSTEM, "No interface has the address from which this rank "
                                               "reached rank 0. Name one in LIBDDP_INTERFACE.");
    }
    free(own.at);
    return status;
}

ddp_status network_open(const settings *config, const network_offer *offer,
                        const network_order *order, const network_opener *opener,
                        job_member *self) {
    if (!opener) return status_fail(DDP_ERROR_UNSUPPORTED, "There is no link between hosts.");
    network_choice choice;
    ddp_status status = follow_order(config, offer, order, &choice);
    if (status != DDP_OK) return status;
    log_write(DDP_LOG_DEBUG, "joining: the other hosts are reached through %s, with %s.",
              choice.interfaces, choice.is_ipv6 ? "IPv6" : "IPv4");

    const void *address = NULL;
    size_t bytes = 0;
    status = opener->open(opener->user, &choice, &address, &bytes);
    if (status != DDP_OK) return status;
    if (bytes == 0 || bytes > NETWORK_ADDRESS_CAPACITY) {
        return status_fail(DDP_ERROR_UNSUPPORTED,
                           "The network address has %zu bytes, and must have 1 to %d. Name fewer "
                           "devices in UCX_NET_DEVICES.",
                           bytes, NETWORK_ADDRESS_CAPACITY);
    }
    self->address = malloc(bytes);
    if (!self->address) return status_fail_errno(ENOMEM, "Cannot join");
    memcpy(self->address, address, bytes);
    self->address_bytes = bytes;
    return DDP_OK;
}

bool network_includes(const network_choice *network, const own_address *address) {
    if (network->is_one_machine && !ip_is_loopback(address->ip)) return false;
    return is_listed(network->interfaces, address->interface) && !ip_is_link_local(address->ip) &&
           ip_family(address->ip) == (network->is_ipv6 ? FAMILY_IPV6 : FAMILY_IPV4);
}

ddp_status network_fail_for_address(const job *joined, int rank) {
    return status_fail(DDP_ERROR_MISMATCH,
                       "Rank %d (%s) gave a network address that rank %d cannot read. Use one "
                       "version of libddp on all hosts.",
                       rank, joined->members[rank].host, joined->rank);
}
