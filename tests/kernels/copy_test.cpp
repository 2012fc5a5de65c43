// Copying with each kernel set.
#include <gtest/gtest.h>

#include <algorithm>

#include "kernels/harness.h"

TEST(KernelCopy, MovesExactlyTheBytesAtAnyAlignment) {
    constexpr size_t margin = 128;
    Random random(1);
    std::vector<unsigned char> source(20000);
    std::generate(source.begin(), source.end(), std::ref(random));
    for (const kernel_set *kernels : runnable_sets()) {
        for (const size_t bytes : {0, 1, 63, 4095, 4096, 4097, 4159, 4160, 4223, 19001}) {
            for (size_t shift = 0; shift < 64; shift++) {
                const unsigned char *from = source.data() + random() % 64;
                std::vector<unsigned char> target(bytes + 2 * margin, 0xA5);
                std::vector<unsigned char> expected = target;
                std::copy_n(from, bytes, &expected[margin - shift]);
                kernels_copy(kernels, &target[margin - shift], from, bytes);
                ASSERT_EQ(target, expected) << kernels_name(kernels) << ", " << bytes << " bytes";
            }
        }
    }
}
