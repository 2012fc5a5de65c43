/* The messages of a join, as bytes on a socket or in a store.
 *
 * A message is 8 bytes of magic, a 32-bit kind, a 32-bit length and a body of that length.
 * Integers are little-endian; a text is a 32-bit length and its bytes.
 *
 * So that any two versions can tell each other that they differ, these never change: the header,
 * WIRE_CAPACITY, WIRE_FAILURE, WIRE_LOCATION, the handshake, and a greeting's fields up to `nonce`.
 *
 *     another rank                        rank 0
 *     GREETING               -- TCP -->
 *                            <-- TCP --   LOCATION   (or the rank reads it from the store)
 *     GREETING               --------->   on the Unix socket there; if that fails, over TCP
 *                            <---------   WELCOME
 *     ARRIVAL + descriptor   --------->
 *                            <---------   NETWORK    } once all have come,
 *     ADDRESS                --------->              } if there are several hosts
 *                            <---------   MEMBERS, then MEMORIES + descriptors   } until each
 *     RECEIVED               --------->                                          } has all
 *     FINISHED               --------->
 *                            <---------   DONE
 *
 * On another machine, a rank gives its descriptor to the porter (porter.h) with a GREETING, is
 * WELCOMEd there, and then sends ARRIVAL. Its MEMBERS and MEMORIES come from the porter.
 *
 * In a job with a token, a handshake (handshake.h) follows each GREETING.
 *
 * Either side may send FAILURE in place of any of these. */
#ifndef DDP_CONTROL_WIRE_H
#define DDP_CONTROL_WIRE_H

#include <stdbool.h>

#include "control/hmac.h"
#include "control/network.h"

enum { WIRE_HEADER_BYTES = 16, WIRE_CAPACITY = 4096, NONCE_BYTES = 16 };

enum { WIRE_VERSION = DDP_VERSION_MAJOR * 1000000 + DDP_VERSION_MINOR * 1000 + DDP_VERSION_PATCH };

typedef enum wire_kind {
    WIRE_INVALID = 0,
    WIRE_GREETING = 1,
    WIRE_FAILURE = 2,  /* a status and a text */
    WIRE_LOCATION = 3, /* the name of rank 0's Unix socket */
    WIRE_RETRY = 4,    /* rank 0 is still in a join that has already failed for this rank */
    WIRE_WELCOME = 5,  /* a number: rank 0's nonce, or the porter's rank */
    WIRE_ARRIVAL = 6,
    WIRE_WHO_IS_LATE = 7, /* answered by LATE */
    WIRE_LATE = 8,        /* a text, such as "ranks 2-3" */
    WIRE_OUT_OF_TIME = 9, /* answered by FAILURE, since only rank 0 knows who is missing */
    WIRE_MEMBERS = 10,    /* the next few, in rank order */
    WIRE_RECEIVED = 11,
    WIRE_DONE = 12,
    WIRE_REFUSAL = 13, /* as FAILURE, for a rank of another job */
    WIRE_NETWORK = 14,
    WIRE_ADDRESS = 15,
    WIRE_MEMORIES = 16, /* of the next few ranks on the receiver's host */
    WIRE_FINISHED = 17,
    WIRE_ENDPOINTS = 18, /* rank 0's for other machines; or a relay's, in MEMBERS' place */
    WIRE_CHALLENGE = 19,
    WIRE_PROOF = 20,
    WIRE_DENIAL = 21,
    WIRE_KIND_COUNT
} wire_kind;

typedef struct wire_message {
    size_t length; /* of what `bytes` holds, header included */
    unsigned char bytes[WIRE_CAPACITY];
} wire_message;

typedef struct wire_nonce {
    unsigned char bytes[NONCE_BYTES];
} wire_nonce;

typedef struct greeting {
    int32_t version;
    uint64_t job;
    int32_t rank;
    int32_t size;
    int32_t pid;
    char host[HOST_NAME_CAPACITY];
    uint64_t nonce;       /* new in each join */
    int32_t spawner;      /* see meeting.h */
    uint64_t unreachable; /* a location to which this rank could not connect, or 0 */
    /* The settings that change results: */
    algorithm_choice algorithm;
    uint64_t bucket_bytes;
    uint64_t thresholds; /* a hash */
} greeting;

typedef struct arrival {
    int32_t porter;     /* the rank that holds this one's memory, and so names its machine */
    int32_t host_ranks; /* the setting */
    network_offer offer;
} arrival;

/* The length that the message will have, as far as its bytes so far show; 0 if they are garbage. */
size_t wire_expected_length(const wire_message *message);

/* WIRE_INVALID unless the message is whole. */
wire_kind wire_kind_of(const wire_message *message);

/* Texts to write are shorter than MESSAGE_CAPACITY. Each wire_read_* is false unless the message is
 * whole, of its kind, and well formed. */

void wire_write_empty(wire_message *message, wire_kind kind);

void wire_write_greeting(wire_message *message, const greeting *hello);
bool wire_read_greeting(const wire_message *message, greeting *hello);

void wire_write_challenge(wire_message *message, uint64_t job_number, const wire_nonce *number);
bool wire_read_challenge(const wire_message *message, uint64_t *job_number, wire_nonce *number);

void wire_write_proof(wire_message *message, const wire_nonce *number, const digest *signature);
bool wire_read_proof(const wire_message *message, wire_nonce *number, digest *signature);

void wire_write_failure(wire_message *message, ddp_status status, const char *text);
void wire_write_refusal(wire_message *message, ddp_status status, const char *text);
/* Takes either. Makes the text the thread's message. */
bool wire_read_failure(const wire_message *message, ddp_status *status);

/* For LOCATION and WELCOME. */
void wire_write_number(wire_message *message, wire_kind kind, uint64_t number);
bool wire_read_number(const wire_message *message, wire_kind kind, uint64_t *number);

void wire_write_late(wire_message *message, const char *ranks);
bool wire_read_late(const wire_message *message, char *ranks, size_t capacity);

void wire_write_endpoints(wire_message *message, const endpoint_list *list);
bool wire_read_endpoints(const wire_message *message, endpoint_list *list);

void wire_write_arrival(wire_message *message, const arrival *news);
bool wire_read_arrival(const wire_message *message, arrival *news);

/* `relays` asks a porter to listen for others, at the port that it then gives with its address. */
void wire_write_network(wire_message *message, const network_order *order, bool relays);
bool wire_read_network(const wire_message *message, network_order *order, bool *relays);

/* Readers of addresses allocate them, even if they then fail. Without memory they give false. */
void wire_write_address(wire_message *message, const job_member *member, int relay_port);
bool wire_read_address(const wire_message *message, job_member *member, int *relay_port);

/* Each returns how many of the `count` it took; the reader 0 if the message is malformed. The
 * reader leaves memory_fd alone. */
int wire_write_members(wire_message *message, const job_member *members, int count);
int wire_read_members(const wire_message *message, job_member *members, int count);

#endif
