// For tests that call ddp_comm_create themselves.
#ifndef DDP_TESTS_FAULTS_OWN_CREATE_H
#define DDP_TESTS_FAULTS_OWN_CREATE_H

#include <atomic>

#include "core/layouts.h"

// For a layout in which each host but the last has as many consecutive ranks as the first.
inline void simulate_layout(const std::string &layout) {
    simulate_hosts(static_cast<int>(layout.rfind('a')) + 1);
}

// A rank that fails before it has reached the others is only a late one to them. These options end
// their wait when the test sets a flag, so that any timeout is a fault.
inline ddp_comm_options options_ended_by(std::atomic<bool> &flag) {
    auto options = sized<ddp_comm_options>();
    options.timeout_seconds = 15;
    options.interrupted = [](void *user) -> int32_t {
        return *static_cast<std::atomic<bool> *>(user);
    };
    options.interrupted_user = &flag;
    return options;
}

#endif
