#include "train/server/address.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/numbers.h"
#include "base/text.h"
#include "control/meeting.h"

static bool is_name(const char *text) {
    for (const char *at = text; *at; at++) {
        if ((unsigned char)*at <= ' ' || (unsigned char)*at >= 0x7F || *at == ',') return false;
    }
    return text[1] != '\0';
}

bool server_address_parse(const char *text, size_t length, server_address *parsed) {
    char given[SERVER_ADDRESS_CAPACITY];
    text_copy(given, size_min(length + 1, sizeof given), text);
    *parsed = (server_address){.is_name = *given == '@'};
    text_copy_printable(parsed->text, sizeof parsed->text, given);
    if (length >= sizeof given) return false;
    if (parsed->is_name) return is_name(given);
    bool takes_any_port = length > 2 && strcmp(given + length - 2, ":0") == 0;
    if (takes_any_port) given[length - 1] = '1';
    if (!address_parse(given, &parsed->network) || strchr(given, ',')) return false;
    if (takes_any_port) parsed->network.port = 0;
    return true;
}

server_address server_address_of_number(uint64_t number) {
    server_address name = {.is_name = true};
    snprintf(name.text, sizeof name.text, "@%016" PRIx64, number);
    return name;
}

server_address server_address_draw(void) {
    return server_address_of_number(meeting_fresh_number());
}

endpoint server_address_socket(const server_address *name) {
    return endpoint_local(hash_number(hash_text(HASH_START, name->text), geteuid()));
}
