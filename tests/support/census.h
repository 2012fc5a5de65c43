// What this process holds, and values that it shares with those that it forks.
#ifndef DDP_TESTS_SUPPORT_CENSUS_H
#define DDP_TESTS_SUPPORT_CENSUS_H

#include <sys/mman.h>

#include <filesystem>
#include <new>
#include <string>

// Sanitizers keep freed memory, and add mappings and a thread of their own.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool is_sanitized = true;
#else
constexpr bool is_sanitized = false;
#endif

struct Census {
    long descriptors, threads, shared_mappings;
    bool operator==(const Census &other) const;
};

std::ostream &operator<<(std::ostream &out, const Census &census);

Census take_census();

// Takes it again for a while if it differs, since the kernel lists a joined thread for a moment.
Census take_census(const Census &expected);

// A line of /proc/self/status, such as "VmRSS:", in bytes.
long memory_in_use(const std::string &name);

std::filesystem::path path_of_loaded(const char *library);

// In the running test.
int failures_so_far();

// The same on all processes.
double seconds_now();

// Make it before run_processes. T has no pointers and needs no destructor.
template <typename T> class Shared {
  public:
    Shared()
        : value_(new (mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
                           -1, 0)) T{}) {}
    ~Shared() { munmap(value_, sizeof(T)); }
    Shared(const Shared &) = delete;
    Shared &operator=(const Shared &) = delete;
    T &operator*() const { return *value_; }
    T *operator->() const { return value_; }

  private:
    T *value_;
};

#endif
