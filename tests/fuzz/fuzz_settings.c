/* The LIBDDP_* variables, one on each line. */
#include <math.h>

#include "base/limits.h"
#include "base/log.h"
#include "fuzz.h"

static void check_warning(void *user, ddp_log_level level, const char *message) {
    (void)user;
    (void)level;
    require_printable(message);
}

static void read_settings(void) {
    log_set_callback(check_warning, NULL);
    settings_warn_of_unknown();
    settings config;
    ddp_status status = settings_read(&config);
    require_fit_to_show(status);
    if (status != DDP_OK) return;
    REQUIRE(isfinite(config.timeout) && config.timeout > 0 && config.late_warning > 0 &&
            config.spin >= 0);
    REQUIRE(config.bucket_bytes > 0 && config.bucket_bytes <= INT64_MAX);
    REQUIRE(config.ports.first >= 0 && config.ports.first <= config.ports.last &&
            config.ports.last <= 65535);
    REQUIRE(config.host_ranks >= 1 && config.host_ranks <= LIMIT_HOST_RANKS);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_with_variables(data, size, read_settings);
    return 0;
}
