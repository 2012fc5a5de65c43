#include "control/store.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/status.h"
#include "control/agent_store.h"

enum { KEY_CAPACITY = 48 };

static void make_key(char *key, store_topic topic, uint64_t number) {
    static const char *const names[] = {
        [STORE_LOCATION] = "location", [STORE_CALL] = "call", [STORE_ENDPOINTS] = "endpoints"};
    snprintf(key, KEY_CAPACITY, "libddp/%s/%" PRIu64, names[topic], number);
}

static ddp_status fail_call(const char *function, const char *key, ddp_status returned) {
    return status_fail(DDP_ERROR_SYSTEM,
                       "The store's %s function failed for the key \"%s\" with %s (%d). Check that "
                       "the store is up and that every rank can reach it.",
                       function, key, status_name(returned), returned);
}

ddp_status store_put(const meeting *plan, store_topic topic, uint64_t number,
                     const wire_message *message) {
    char key[KEY_CAPACITY];
    make_key(key, topic, number);
    if (plan->agent) return agent_store_set(plan->agent, key, message);
    ddp_status status = plan->store->set(plan->store->user, key, message->bytes, message->length);
    return status == DDP_OK ? DDP_OK : fail_call("set", key, status);
}

ddp_status store_get(const meeting *plan, store_topic topic, uint64_t number,
                     wire_message *message) {
    char key[KEY_CAPACITY];
    make_key(key, topic, number);
    if (plan->agent) return agent_store_get(plan->agent, key, message);
    size_t bytes = 0;
    ddp_status status =
        plan->store->get(plan->store->user, key, message->bytes, sizeof message->bytes, &bytes);
    message->length = status == DDP_OK && bytes <= sizeof message->bytes ? bytes : 0;
    return status == DDP_OK || status == DDP_PENDING ? DDP_OK : fail_call("get", key, status);
}
