#include "kernels/cuda/fatbin.h"

#include <stddef.h>

#ifdef FATBIN_PATH
__asm__(".pushsection .rodata\n"
        ".balign 64\n"
        "fatbin_image:\n"
        ".incbin \"" FATBIN_PATH "\"\n"
        ".popsection");
extern const char fatbin_image[] __attribute__((visibility("hidden")));

const fatbin embedded_fatbin = {fatbin_image, FATBIN_TOOLKIT_VERSION, FATBIN_TARGETS};
#else
const fatbin embedded_fatbin = {NULL, 0, ""};
#endif
