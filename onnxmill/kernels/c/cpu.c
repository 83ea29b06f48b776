// The targets of this build, fastest first, and which of them the CPU can run.
#include "target.h"

typedef struct {
    const char *name;
    const Target *target;
    unsigned needs;
} Candidate;

#if defined(__x86_64__)

#include <cpuid.h>

enum { AVX2 = 1, AVX_VNNI = 2, AVX512 = 4, AVX512_VNNI = 8 };
extern const Target avx512_vnni, avx_vnni, avx512, avx2;
static const Candidate CANDIDATES[] = {
    {"avx512_vnni", &avx512_vnni, AVX2 | AVX512 | AVX512_VNNI},
    {"avx_vnni", &avx_vnni, AVX2 | AVX_VNNI},
    {"avx512", &avx512, AVX2 | AVX512},
    {"avx2", &avx2, AVX2},
};

static bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static unsigned find_features(void) {
    unsigned a, b, c, d, saved;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_FMA)) return 0;
    // Wide registers are of use only if the operating system saves them.
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has(saved, 0x6) || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return 0;
    unsigned found = has(b, bit_AVX2) ? AVX2 : 0;
    if (has(saved, 0xe0) && has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL))
        found |= AVX512;
    if (has(c, bit_AVX512VNNI)) found |= AVX512_VNNI;
    if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, bit_AVXVNNI)) found |= AVX_VNNI;
    return found;
}

#else

extern const Target neon_dot;
static const Candidate CANDIDATES[] = {{"neon_dot", &neon_dot, 1}};

#if defined(__APPLE__)
static unsigned find_features(void) { return 1; } // Every arm64 Mac has dot products.
#else
#include <sys/auxv.h>
static unsigned find_features(void) { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#endif

#endif

enum { COUNT = sizeof CANDIDATES / sizeof *CANDIDATES };

// Asked once, since a virtual machine takes microseconds to answer.
static unsigned features;
__attribute__((constructor)) static void note_features(void) { features = find_features(); }

const Target *runnable_target(int64_t number) {
    bool runs = number >= 0 && number < COUNT && !(CANDIDATES[number].needs & ~features);
    return runs ? CANDIDATES[number].target : NULL;
}

// Null past the last target.
EXPORT const char *onnxmill_target_name(int64_t number) {
    return number >= 0 && number < COUNT ? CANDIDATES[number].name : NULL;
}

EXPORT bool onnxmill_target_runs(int64_t number) { return runnable_target(number); }
