/* The launchers' variables, one on each line. */
#include "base/limits.h"
#include "fuzz.h"

static void plan_meeting(void) {
    settings config;
    if (settings_read(&config) != DDP_OK) return;
    meeting plan;
    ddp_status status = meeting_plan(&(ddp_comm_options){0}, &config, &plan);
    require_fit_to_show(status);
    if (status != DDP_OK) return;
    REQUIRE(plan.self.rank >= 0 && plan.self.rank < plan.self.size &&
            plan.self.size <= LIMIT_RANKS);
    require_printable(plan.place);
    bool is_confined = plan.way == MEET_BY_LAUNCHER && config.ports.first;
    port_range allowed = is_confined ? config.ports : (port_range){1, 65535};
    for (int i = 0; i < plan.port_count; i++) {
        REQUIRE(*plan.address.host && plan.ports[i] >= allowed.first &&
                plan.ports[i] <= allowed.last);
        for (int j = 0; j < i; j++) REQUIRE(plan.ports[i] != plan.ports[j]);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_with_variables(data, size, plan_meeting);
    return 0;
}
