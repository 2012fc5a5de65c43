// Surroundings that a test without privileges cannot make, by wrapping libc at link time. Each
// lasts for the rest of the calling process. No connection ever leaves the loopback interface.
#ifndef DDP_TESTS_CONTROL_PRETEND_H
#define DDP_TESTS_CONTROL_PRETEND_H

#include <cstdint>

// Unix sockets are shared only with processes that give the same number. The default is 0.
void pretend_machine(int number);

void pretend_peers_are_another_user();

// Greetings carry this version, and only the fields that every version has.
void pretend_version(int32_t version);

// The name "late.test" fails to resolve that many times and then means 127.0.0.1; a look-up of
// "stuck.test" never returns. Neither reaches a name server.
void pretend_failed_look_ups(int count);

#endif
