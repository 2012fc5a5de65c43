/* Choosing the transport between hosts, and the interfaces from the connections that worked. */
#ifndef DDP_CONTROL_NETWORK_H
#define DDP_CONTROL_NETWORK_H

#include "control/ip.h"
#include "control/join.h"

enum { NETWORK_MOST_ROUTES = 8 };

/* An address at which rank 0 answered. */
typedef struct route {
    ip_address theirs;
    ip_address ours;  /* not sent */
    int32_t families; /* of the interface that this rank would use */
} route;

/* What one rank can reach. */
typedef struct network_offer {
    int32_t families;                  /* of the interface that the setting names, or FAMILY_ANY */
    int32_t route_count;               /* 0 on rank 0's machine */
    route routes[NETWORK_MOST_ROUTES]; /* the first is that of the rank's connection */
    ip_address reached;                /* rank 0's end of that connection; not sent */
    transport_choice transport;        /* its setting */
    bool has_rdma;
} network_offer;

/* Rank 0's choice for all. */
typedef struct network_order {
    bool is_one_machine;
    ip_address shared;   /* an address of rank 0 that every other machine reached, or zeros */
    network_choice root; /* for rank 0's machine */
} network_order;

/* Fills in the rest of an offer that has its routes. Fails if the setting is wrong. */
ddp_status network_complete_offer(const settings *config, const network_opener *opener,
                                  network_offer *offer);

/* From the offers of all ranks. */
ddp_status network_decide(const settings *config, const network_offer *offers, int size,
                          network_order *order);

/* Opens this rank's end of the network, and gives `self` a copy of its address. */
ddp_status network_open(const settings *config, const network_offer *offer,
                        const network_order *order, const network_opener *opener, job_member *self);

/* Whether other hosts are meant to reach this one at that address. */
bool network_includes(const network_choice *network, const own_address *address);

/* For a member whose address is not of the kind that this rank's link reads. */
ddp_status network_fail_for_address(const job *joined, int rank);

#endif
