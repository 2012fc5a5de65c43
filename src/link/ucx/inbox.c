#include "link/ucx/inbox.h"

#include <stdlib.h>
#include <string.h>

typedef struct early_packet {
    struct early_packet *next;
    uint32_t number;
    packet copy;
    unsigned char bytes[];
} early_packet;

ucx_message ucx_wrap(const packet *sent, ucx_envelope envelope,
                     unsigned char buffer[UCX_HEADER_CAPACITY]) {
    envelope.head_bytes = (uint16_t)sent->head_bytes;
    unsigned char *after_head = buffer + sent->head_bytes;
    memcpy(buffer, sent->head, sent->head_bytes);
    memcpy(after_head, &envelope, sizeof envelope);
    if (!sent->body_bytes)
        return (ucx_message){after_head, sizeof envelope, buffer, sent->head_bytes};
    return (ucx_message){buffer, sent->head_bytes + sizeof envelope, sent->body, sent->body_bytes};
}

bool ucx_read_envelope(const ucx_message *message, ucx_envelope *envelope) {
    if (message->header_bytes < sizeof *envelope) return false;
    memcpy(envelope, (const char *)message->header + message->header_bytes - sizeof *envelope,
           sizeof *envelope);
    return true;
}

bool ucx_unwrap(const ucx_message *message, const ucx_envelope *envelope, size_t packet_limit,
                packet *arrived) {
    size_t head_bytes = message->header_bytes - sizeof *envelope;
    *arrived = head_bytes
                   ? (packet){message->header, head_bytes, message->data, message->data_bytes}
                   : (packet){message->data, message->data_bytes, message->data, 0};
    return arrived->head_bytes == envelope->head_bytes && arrived->head_bytes >= 1 &&
           arrived->head_bytes <= LINK_HEAD_BYTES && arrived->body_bytes <= packet_limit;
}

/* Numbers wrap, so they are compared by their distance from the next one due. */
static bool keep(ucx_inbox *self, uint32_t number, const packet *arrived) {
    uint32_t distance = number - self->delivered;
    early_packet **place = &self->early;
    while (*place && (*place)->number - self->delivered < distance) place = &(*place)->next;
    if (distance > UCX_MOST_EARLY || (*place && (*place)->number == number)) return false;

    early_packet *kept = malloc(sizeof *kept + arrived->head_bytes + arrived->body_bytes);
    if (!kept) return false;
    unsigned char *body = kept->bytes + arrived->head_bytes;
    *kept = (early_packet){
        *place, number, {kept->bytes, arrived->head_bytes, body, arrived->body_bytes}};
    memcpy(kept->bytes, arrived->head, arrived->head_bytes);
    memcpy(body, arrived->body, arrived->body_bytes);
    *place = kept;
    return true;
}

static void drop_first(ucx_inbox *self) {
    early_packet *first = self->early;
    self->early = first->next;
    free(first);
}

bool ucx_inbox_accept(ucx_inbox *self, const transport *link, int peer, uint32_t number,
                      const packet *arrived) {
    if (number != self->delivered) return keep(self, number, arrived);
    link->events->on_packet(link->user, peer, arrived);
    for (self->delivered++; self->early && self->early->number == self->delivered;
         self->delivered++) {
        link->events->on_packet(link->user, peer, &self->early->copy);
        drop_first(self);
    }
    return true;
}

void ucx_inbox_clear(ucx_inbox *self) {
    while (self->early) drop_first(self);
}
