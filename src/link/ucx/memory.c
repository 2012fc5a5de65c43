#include "link/ucx/memory.h"

#include <stdlib.h>
#include <string.h>

#include "link/ucx/library.h"

/* A ticket is this, followed by UCX's key. */
typedef struct {
    uint64_t address, bytes;
} extent;

struct ucx_registration {
    ucx_registration *next;
    arena_block *block;
    ucx_memory *memory; /* NULL if UCX refused, so that it is not asked again */
    int users;
    size_t key_bytes;
    unsigned char key[LINK_TICKET_BYTES - sizeof(extent)];
};

static void register_block(ucx_registration *self, ucx_context *context) {
    ucx_map_params params = {.mask = UCX_MAP_ADDRESS | UCX_MAP_BYTES | UCX_MAP_MEMORY_TYPE,
                             .address = self->block->data,
                             .bytes = self->block->bytes,
                             .memory_type = UCX_MEMORY_HOST};
    ucx_memory *memory = NULL;
    if (ucx.ucp_mem_map(context, &params, &memory) != UCX_OK) return;
    void *key = NULL;
    if (ucx.ucp_rkey_pack(context, memory, &key, &self->key_bytes) == UCX_OK) {
        if (self->key_bytes <= sizeof self->key) {
            memcpy(self->key, key, self->key_bytes);
            self->memory = memory;
        }
        ucx.ucp_rkey_buffer_release(key);
    }
    if (!self->memory) ucx.ucp_mem_unmap(context, memory);
}

ucx_registration *ucx_registration_find(ucx_link *link, const void *data, size_t bytes) {
    arena_block *block = arena_find(link->arena, data, bytes);
    if (!block) return NULL;
    ucx_registration *self = link->registrations;
    while (self && self->block != block) self = self->next;
    ucx_registration *added = self ? NULL : malloc(sizeof *added);
    if (added) {
        self = added;
        *self = (ucx_registration){.next = link->registrations, .block = block};
        link->registrations = self;
        register_block(self, link->node.context);
    } else {
        arena_block_release(block);
    }
    if (!self || !self->memory) return NULL;
    self->users++;
    return self;
}

void ucx_registration_release(ucx_registration *self) { self->users--; }
ucx_memory *ucx_registration_memory(const ucx_registration *self) { return self->memory; }

void ucx_registrations_sweep(ucx_link *link) {
    for (ucx_registration **place = &link->registrations; *place;) {
        ucx_registration *self = *place;
        if (!link->is_closing && (self->users > 0 || !arena_block_is_unused(self->block))) {
            place = &self->next;
            continue;
        }
        *place = self->next;
        if (self->memory) ucx.ucp_mem_unmap(link->node.context, self->memory);
        arena_block_release(self->block);
        free(self);
    }
}

bool ucx_expose(transport *base, const void *data, size_t bytes, link_ticket *ticket,
                void **exposure) {
    ucx_link *link = (ucx_link *)base;
    ucx_registration *self = link->can_pull ? ucx_registration_find(link, data, bytes) : NULL;
    if (!self) return false;
    extent exposed = {(uintptr_t)data, bytes};
    memcpy(ticket->bytes, &exposed, sizeof exposed);
    memcpy(ticket->bytes + sizeof exposed, self->key, self->key_bytes);
    ticket->length = sizeof exposed + self->key_bytes;
    *exposure = self;
    return true;
}

void ucx_conceal(transport *base, void *exposure) {
    (void)base;
    ucx_registration_release(exposure);
}

void ucx_copy_ticket(link_ticket *target, const link_ticket *source) {
    *target = (link_ticket){.length = source->length};
    memcpy(target->bytes, source->bytes, size_min(source->length, sizeof target->bytes));
}

bool ucx_read_ticket(const link_ticket *ticket, size_t offset, size_t bytes, uint64_t *address,
                     const void **packed_key) {
    extent exposed;
    if (ticket->length <= sizeof exposed || ticket->length > sizeof ticket->bytes) return false;
    memcpy(&exposed, ticket->bytes, sizeof exposed);
    *address = exposed.address + offset;
    *packed_key = ticket->bytes + sizeof exposed;
    return offset <= exposed.bytes && bytes <= exposed.bytes - offset;
}
