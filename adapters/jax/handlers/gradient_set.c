#include "gradient_set.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void gradient_sets_destroy(gradient_set *first) {
    while (first) {
        gradient_set *next = first->next;
        lib.ddp_buckets_destroy(first->buckets);
        free(first->in_buckets);
        free(first->in_xla);
        free(first->bucket_of);
        free(first->names);
        free(first);
        first = next;
    }
}

static bool serves(const gradient_set *self, const call *asked, const xla_text *names) {
    if (self->count != asked->leaf_count || self->device_type != asked->options.device_type ||
        self->device_index != asked->options.device_index || self->name_bytes != names->length ||
        memcmp(self->names, names->start, names->length) != 0) {
        return false;
    }
    for (size_t i = 0; i < self->count; i++) {
        const ddp_tensor *ours = &self->in_xla[i];
        if (ours->dtype != asked->leaves[i].dtype || ours->count != (size_t)asked->leaves[i].count)
            return false;
    }
    return true;
}

static gradient_set *allocate(const call *asked, const xla_text *names) {
    gradient_set *self = malloc(sizeof *self);
    if (!self) return NULL;
    size_t count = asked->leaf_count;
    *self = (gradient_set){.count = count,
                           .in_buckets = calloc(count + 1, sizeof *self->in_buckets),
                           .in_xla = calloc(count + 1, sizeof *self->in_xla),
                           .bucket_of = calloc(count + 1, sizeof *self->bucket_of),
                           .names = strndup(names->start, names->length),
                           .name_bytes = names->length,
                           .device_type = asked->options.device_type,
                           .device_index = asked->options.device_index};
    if (self->in_buckets && self->in_xla && self->bucket_of && self->names) return self;
    gradient_sets_destroy(self);
    return NULL;
}

static ddp_status declare(gradient_set *self, const call *asked) {
    const ddp_buckets_options options = {.struct_size = sizeof options,
                                         .device_type = self->device_type,
                                         .device_index = self->device_index};
    ddp_status status = lib.ddp_buckets_create(asked->team->comm, &options, &self->buckets);
    const char *line = self->names;
    for (size_t i = 0; status == DDP_OK && i < self->count; i++) {
        char name[256];
        size_t length = strcspn(line, "\n");
        (void)snprintf(name, sizeof name, "%.*s", (int)length, line);
        line += length + (line[length] == '\n');
        ddp_tensor tensor = {.struct_size = sizeof tensor,
                             .count = (size_t)asked->leaves[i].count,
                             .dtype = (ddp_dtype)asked->leaves[i].dtype,
                             .device_type = self->device_type};
        self->in_xla[i] = self->in_buckets[i] = tensor;
        tensor.name = name;
        status = lib.ddp_buckets_declare(self->buckets, &tensor, NULL);
    }
    return status;
}

static ddp_status commit(gradient_set *self) {
    ddp_status status = lib.ddp_buckets_commit(self->buckets);
    for (size_t i = 0; status == DDP_OK && i < self->count; i++) {
        ddp_region place = {.struct_size = sizeof place};
        status = lib.ddp_buckets_tensor(self->buckets, (int32_t)i, &place);
        self->in_buckets[i].data = place.data;
        self->bucket_of[i] = place.bucket;
    }
    return status;
}

ddp_status gradient_set_for(call *asked, gradient_set **set) {
    const xla_text *names = call_text(asked, "names");
    if (!names) return call_refuse(asked, call_fail_malformed(asked));
    for (*set = asked->team->sets; *set; *set = (*set)->next) {
        if (serves(*set, asked, names)) return DDP_OK;
    }
    gradient_set *self = allocate(asked, names);
    if (!self) return call_refuse(asked, call_fail_no_memory(asked));
    ddp_status status = call_refuse(asked, declare(self, asked));
    if (status == DDP_OK) status = call_keep(asked, commit(self));
    if (status != DDP_OK) {
        gradient_sets_destroy(self);
        return status;
    }
    self->next = asked->team->sets;
    *set = asked->team->sets = self;
    return DDP_OK;
}
