// The library's log, as text, for as long as this lives.
#ifndef DDP_TESTS_SUPPORT_CAPTURED_LOG_H
#define DDP_TESTS_SUPPORT_CAPTURED_LOG_H

#include <mutex>
#include <string>

#include "ddp_abi.h"

class CapturedLog {
  public:
    CapturedLog() { ddp_set_log_callback(write, this); }
    ~CapturedLog() { ddp_set_log_callback(nullptr, nullptr); }
    CapturedLog(const CapturedLog &) = delete;
    CapturedLog &operator=(const CapturedLog &) = delete;

    std::string text() const {
        const std::lock_guard<std::mutex> held(lock_);
        return text_;
    }

  private:
    static void write(void *user, ddp_log_level, const char *message) {
        auto &self = *static_cast<CapturedLog *>(user);
        const std::lock_guard<std::mutex> held(self.lock_);
        self.text_ += std::string(message) + "\n";
    }

    mutable std::mutex lock_;
    std::string text_;
};

#endif
