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
        free(first->parameters);
        free(first->gradient_shards);
        free(first->parameter_shards);
        free(first->shard_offsets);
        free(first->bucket_of);
        free(first->names);
        free(first);
        first = next;
    }
}

static bool serves(const gradient_set *self, const call *asked, const xla_text *names,
                   const set_kind *kind) {
    if (memcmp(&self->kind, kind, sizeof *kind) != 0) return false;
    if (self->count != asked->leaf_count || self->device_type != asked->options.device_type ||
        self->device_index != asked->options.device_index || self->name_bytes != names->length ||
        memcmp(self->names, names->start, names->length) != 0) {
        return false;
    }
    for (size_t i = 0; i < self->count; i++) {
        const ddp_tensor *ours = &self->in_buckets[i];
        if (ours->dtype != asked->leaves[i].dtype || ours->count != (size_t)asked->leaves[i].count)
            return false;
    }
    return true;
}

static gradient_set *allocate(const call *asked, const xla_text *names, const set_kind *kind) {
    gradient_set *self = malloc(sizeof *self);
    if (!self) return NULL;
    size_t count = asked->leaf_count;
    *self = (gradient_set){.kind = *kind,
                           .count = count,
                           .in_buckets = calloc(count + 1, sizeof *self->in_buckets),
                           .in_xla = calloc(count + 1, sizeof *self->in_xla),
                           .parameters = calloc(count + 1, sizeof *self->parameters),
                           .gradient_shards = calloc(count + 1, sizeof *self->gradient_shards),
                           .parameter_shards = calloc(count + 1, sizeof *self->parameter_shards),
                           .shard_offsets = calloc(count + 1, sizeof *self->shard_offsets),
                           .bucket_of = calloc(count + 1, sizeof *self->bucket_of),
                           .names = strndup(names->start, names->length),
                           .name_bytes = names->length,
                           .device_type = asked->options.device_type,
                           .device_index = asked->options.device_index};
    if (self->in_buckets && self->in_xla && self->parameters && self->gradient_shards &&
        self->parameter_shards && self->shard_offsets && self->bucket_of && self->names) {
        return self;
    }
    gradient_sets_destroy(self);
    return NULL;
}

static ddp_status declare(gradient_set *self, const call *asked) {
    const ddp_buckets_options options = {.struct_size = sizeof options,
                                         .device_type = self->device_type,
                                         .device_index = self->device_index,
                                         .strategy = (ddp_strategy)self->kind.strategy,
                                         .staleness = (int32_t)self->kind.staleness};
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
        self->in_buckets[i] = tensor;
        tensor.name = name;
        status = lib.ddp_buckets_declare(self->buckets, &tensor, NULL);
    }
    return status;
}

static ddp_status find_parameter(gradient_set *self, size_t i) {
    ddp_region place = {.struct_size = sizeof place};
    ddp_status status = lib.ddp_buckets_parameter(self->buckets, (int32_t)i, &place);
    self->parameters[i] = self->in_buckets[i];
    self->parameters[i].data = place.data;
    if (status != DDP_OK || !gradient_set_is_sharded(self)) return status;
    ddp_shard shard = {.struct_size = sizeof shard};
    status = lib.ddp_buckets_shard(self->buckets, (int32_t)i, &shard);
    ddp_tensor part = self->in_buckets[i];
    part.count = shard.count;
    self->gradient_shards[i] = self->parameter_shards[i] = part;
    self->gradient_shards[i].data = shard.gradient;
    self->parameter_shards[i].data = shard.parameter;
    self->shard_offsets[i] = shard.offset;
    return status;
}

static ddp_status commit(gradient_set *self) {
    bool holds_parameters =
        gradient_set_is_sharded(self) || self->kind.strategy == DDP_STRATEGY_PARAMETER_SERVER;
    ddp_status status = lib.ddp_buckets_commit(self->buckets);
    for (size_t i = 0; status == DDP_OK && i < self->count; i++) {
        ddp_region place = {.struct_size = sizeof place};
        status = lib.ddp_buckets_gradient(self->buckets, (int32_t)i, &place);
        self->in_buckets[i].data = place.data;
        self->bucket_of[i] = place.bucket;
        if (status == DDP_OK && holds_parameters) status = find_parameter(self, i);
    }
    return status;
}

ddp_status gradient_set_for(call *asked, gradient_set **set) {
    const xla_text *names = call_text(asked, "names");
    const set_kind *kind = call_struct(asked, "set", XLA_INT64, sizeof *kind);
    if (!names || !kind) return call_refuse(asked, call_fail_malformed(asked));
    for (*set = asked->team->sets; *set; *set = (*set)->next) {
        if (serves(*set, asked, names, kind)) return DDP_OK;
    }
    gradient_set *self = allocate(asked, names, kind);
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

ddp_status gradient_set_copy_out(gradient_set *self, call *asked, const ddp_tensor *list) {
    for (size_t i = 0; i < self->count; i++) {
        self->in_xla[i] = list[i];
        self->in_xla[i].data = call_result(asked, i);
    }
    return lib.ddp_tensors_copy(list, self->in_xla, self->count, 1, NULL, &asked->options);
}

ddp_status gradient_set_copy_in(gradient_set *self, call *asked, size_t first,
                                const ddp_tensor *list) {
    for (size_t i = 0; i < self->count; i++) {
        self->in_xla[i] = list[i];
        self->in_xla[i].data = call_operand(asked, first + i);
    }
    return lib.ddp_tensors_copy(self->in_xla, list, self->count, 1, NULL, &asked->options);
}
