/* The replies of torchrun's store. */
#include "control/agent_store.h"
#include "fuzz.h"
#include "scripted_network.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const settings config = {.timeout = 1e6, .late_warning = 1e6};
    const meeting plan = {.config = &config, .address = {"127.0.0.1", 1}};
    waiter wait = waiter_start(&(ddp_comm_options){0}, &config);
    script_add_peer(data, size, false);
    agent_store *store = NULL;
    ddp_status status = agent_store_open(&plan, &wait, &store);
    REQUIRE(status == DDP_OK);
    for (int i = 0; i < 4 && status == DDP_OK; i++) {
        wire_message value;
        status = agent_store_get(store, "libddp/endpoints/18446744073709551615", &value);
        REQUIRE(value.length <= WIRE_CAPACITY);
        if (status == DDP_OK)
            status = agent_store_set(store, "libddp/endpoints/18446744073709551615", &value);
    }
    require_fit_to_show(status);
    agent_store_close(store);
    script_end();
    return 0;
}
