// Choosing a kernel set.
#include <gtest/gtest.h>

#include "kernels/harness.h"

extern "C" {
#include "base/status.h"
}

#if defined(__x86_64__)
#include <fstream>
#include <iterator>
#include <set>
#include <sstream>

// By the kernel's account of the CPU, not the library's.
static std::string expected_sets() {
    std::ifstream cpuinfo("/proc/cpuinfo");
    std::string line;
    while (std::getline(cpuinfo, line) && line.rfind("flags", 0) != 0) continue;
    std::istringstream words(line);
    std::set<std::string> flags(std::istream_iterator<std::string>(words), {});
    std::string names = "scalar";
    if (flags.count("avx2") && flags.count("fma") && flags.count("f16c")) names += " avx2";
    if (flags.count("avx512bw") && flags.count("avx512dq") && flags.count("avx512vl"))
        names += " avx512";
    return names;
}
constexpr const char *foreign_set = "neon";
#else
static std::string expected_sets() { return "scalar neon"; }
constexpr const char *foreign_set = "avx2";
#endif

TEST(KernelSelection, OffersEverySetThatTheCpuRuns) {
    EXPECT_EQ(kernels_available(), expected_sets());
}

TEST(KernelSelection, AutoIsTheFastest) {
    const kernel_set *kernels = nullptr;
    ASSERT_EQ(kernels_select("auto", &kernels), DDP_OK);
    std::string names = expected_sets();
    EXPECT_EQ(kernels_name(kernels), names.substr(names.rfind(' ') + 1));
}

TEST(KernelSelection, RefusesOtherNamesAndListsTheChoices) {
    for (const char *name : {foreign_set, "", "Scalar", "scalar ", "%s%n"}) {
        const kernel_set *kernels = nullptr;
        EXPECT_EQ(kernels_select(name, &kernels), DDP_ERROR_SETTING);
        std::string message = status_message();
        EXPECT_EQ(message.find("LIBDDP_KERNELS is \"" + std::string(name) + "\""), 0U) << message;
        EXPECT_NE(message.find(expected_sets()), std::string::npos) << message;
    }
}
