#include "support/census.h"

#include <dlfcn.h>
#include <gtest/gtest.h>
#include <link.h>

#include <chrono>
#include <fstream>

#include "support/processes.h"

namespace {

long entries_in(const char *folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
}

} // namespace

bool Census::operator==(const Census &other) const {
    return descriptors == other.descriptors && threads == other.threads &&
           shared_mappings == other.shared_mappings;
}

std::ostream &operator<<(std::ostream &out, const Census &census) {
    return out << census.descriptors << " descriptors, " << census.threads << " threads, "
               << census.shared_mappings << " shared mappings";
}

Census take_census() {
    Census found = {entries_in("/proc/self/fd"), entries_in("/proc/self/task"), 0};
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
        found.shared_mappings += contains(line, "memfd:libddp");
    }
    return found;
}

Census take_census(const Census &expected) {
    for (int i = 0; i < 400; i++) {
        if (take_census() == expected) return expected;
        sleep_seconds(0.005);
    }
    return take_census();
}

long memory_in_use(const std::string &name) {
    std::ifstream status("/proc/self/status");
    std::string word;
    while (status >> word && word != name) continue;
    long kibibytes = 0;
    if (!(status >> kibibytes)) throw std::runtime_error("no " + name + " in /proc/self/status");
    return kibibytes << 10;
}

std::filesystem::path path_of_loaded(const char *library) {
    const link_map *loaded = nullptr;
    void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    return handle && dlinfo(handle, RTLD_DI_LINKMAP, &loaded) == 0 ? loaded->l_name : "";
}

int failures_so_far() {
    return testing::UnitTest::GetInstance()->current_test_info()->result()->total_part_count();
}

double seconds_now() {
    const auto now = std::chrono::steady_clock::now();
    return std::chrono::duration<double>(now.time_since_epoch()).count();
}
