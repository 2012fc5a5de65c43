/* Addresses, host names and Slurm's lists of nodes. No name is looked up. */
#include <stdlib.h>
#include <string.h>

#include "control/master.h"
#include "fuzz.h"

static void require_host(const char *host) {
    require_printable(host);
    REQUIRE(*host && !strchr(host, ' '));
    endpoint at;
    if (!address_is_numeric(host, &at)) {
        REQUIRE(!strchr(host, ':'));
        return;
    }
    char text[IP_TEXT_CAPACITY];
    endpoint_set_port(&at, 65535);
    endpoint_describe(&at, text);
    address again;
    endpoint same;
    REQUIRE(address_parse(text, &again) && again.port == 65535);
    REQUIRE(address_is_numeric(again.host, &same) &&
            ip_equal(endpoint_ip(&at), endpoint_ip(&same)));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *text = fuzz_text(data, size);
    address parsed;
    if (address_parse(text, &parsed)) {
        REQUIRE(parsed.port >= 1 && parsed.port <= 65535);
        require_host(parsed.host);
    }
    if (address_parse_host(text, &parsed)) require_host(parsed.host);
    char first[24];
    if (master_first_of_list(text, first, sizeof first)) REQUIRE(*first && !strpbrk(first, "[],"));
    free(text);
    return 0;
}
