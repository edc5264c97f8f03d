// CUDA C++ in terms of C++. It follows builtins.h at the head of every kernel's source.

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one at a time, and a module has no other zeroed data: its .bss is the shared memory.
#define __shared__ static
#define __syncthreads() standin::block_barrier(__LINE__)

using namespace builtins;
using size_t = unsigned long;
constexpr int warpSize = 32;

#define STANDIN_VECTORS(name, T)                         \
    struct __align__(2 * sizeof(T)) name##2 { T x, y; }; \
    struct __align__(4 * sizeof(T)) name##4 { T x, y, z, w; };
STANDIN_VECTORS(float, float)
STANDIN_VECTORS(int, int)
STANDIN_VECTORS(uint, unsigned)

// The C library's function, its float form, and the overload for float.
#define STANDIN_MATH(name, doubles, floats) \
    extern "C" double name doubles;         \
    extern "C" float name##f floats;        \
    float name floats __asm__(#name "f");
#define STANDIN_UNARY(name) STANDIN_MATH(name, (double), (float))
#define STANDIN_BINARY(name) STANDIN_MATH(name, (double, double), (float, float))
// clang-format off
STANDIN_UNARY(acos) STANDIN_UNARY(acosh) STANDIN_UNARY(asin) STANDIN_UNARY(asinh)
STANDIN_UNARY(atan) STANDIN_UNARY(atanh) STANDIN_UNARY(cbrt) STANDIN_UNARY(ceil)
STANDIN_UNARY(cos) STANDIN_UNARY(cosh) STANDIN_UNARY(erf) STANDIN_UNARY(erfc)
STANDIN_UNARY(exp) STANDIN_UNARY(exp2) STANDIN_UNARY(expm1) STANDIN_UNARY(fabs)
STANDIN_UNARY(floor) STANDIN_UNARY(lgamma) STANDIN_UNARY(log) STANDIN_UNARY(log10)
STANDIN_UNARY(log1p) STANDIN_UNARY(log2) STANDIN_UNARY(nearbyint) STANDIN_UNARY(rint)
STANDIN_UNARY(round) STANDIN_UNARY(sin) STANDIN_UNARY(sinh) STANDIN_UNARY(sqrt)
STANDIN_UNARY(tan) STANDIN_UNARY(tanh) STANDIN_UNARY(tgamma) STANDIN_UNARY(trunc)
STANDIN_BINARY(atan2) STANDIN_BINARY(copysign) STANDIN_BINARY(fmax) STANDIN_BINARY(fmin)
STANDIN_BINARY(fmod) STANDIN_BINARY(hypot) STANDIN_BINARY(nextafter) STANDIN_BINARY(pow)
STANDIN_BINARY(remainder)
STANDIN_MATH(fma, (double, double, double), (float, float, float))
STANDIN_MATH(ldexp, (double, int), (float, int))
STANDIN_MATH(frexp, (double, int*), (float, int*))
#define isnan(x) bool(__builtin_isnan(x))
#define isinf(x) bool(__builtin_isinf(x))
#define isfinite(x) bool(__builtin_isfinite(x))
#define signbit(x) bool(__builtin_signbit(x))
extern "C" void* memcpy(void*, const void*, size_t);
// clang-format on

// For floats these are fmin and fmax, which drop a NaN.
template <class A, class B>
auto min(A a, B b) -> decltype(a + b) {
    return a < b || b != b ? a : b;
}

template <class A, class B>
auto max(A a, B b) -> decltype(a + b) {
    return a > b || b != b ? a : b;
}

inline void __syncwarp(unsigned mask = ~0u) {
    standin::warp_exchange(standin::Exchange::sync, mask, 0, 0, 32);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
    return standin::warp_exchange(standin::Exchange::ballot, mask, vote != 0, 0, 32);
}

// Small integers are promoted, as CUDA has no overload for them.
#define STANDIN_SHUFFLE(name, kind)                                                             \
    template <class T>                                                                          \
    auto name(unsigned mask, T given, unsigned operand, int width = 32) {                       \
        union {                                                                                 \
            unsigned long long bits;                                                            \
            decltype(+given) value;                                                             \
        } u = {};                                                                               \
        u.value = given;                                                                        \
        u.bits = standin::warp_exchange(standin::Exchange::kind, mask, u.bits, operand, width); \
        return u.value;                                                                         \
    }
STANDIN_SHUFFLE(__shfl_sync, index)
STANDIN_SHUFFLE(__shfl_xor_sync, butterfly)
STANDIN_SHUFFLE(__shfl_down_sync, down)
STANDIN_SHUFFLE(__shfl_up_sync, up)

// Threads change only at barriers, so a plain update is atomic.
#define STANDIN_ATOMIC(name, updated)                 \
    template <class T>                                \
    T name(T* address, decltype(T() + T()) operand) { \
        const T old = *address;                       \
        *address = updated;                           \
        return old;                                   \
    }
STANDIN_ATOMIC(atomicAdd, old + operand)
STANDIN_ATOMIC(atomicMax, max(old, operand))
STANDIN_ATOMIC(atomicMin, min(old, operand))
STANDIN_ATOMIC(atomicOr, old | operand)
STANDIN_ATOMIC(atomicExch, operand)

template <class T>
T atomicCAS(T* address, decltype(T()) expected, decltype(T()) desired) {
    const T old = *address;
    if (old == expected) *address = desired;
    return old;
}

// What nvrtc/ptx.cpp makes of `asm` statements.
namespace standin {

inline void ptx_widen_f16(float& to, unsigned short x) { to = cvt_f32_f16(x); }
inline void ptx_round_to_f16(unsigned short& to, float x) { to = cvt_rn_f16_f32(x); }
inline void ptx_round_to_bf16(unsigned short& to, float x) { to = cvt_rn_bf16_f32(x); }

template <bool transposed>
void ptx_ldmatrix(unsigned& a, unsigned& b, unsigned& c, unsigned& d, const void* row) {
    unsigned to[4];
    load_matrices(to, row, transposed);
    a = to[0], b = to[1], c = to[2], d = to[3];
}

template <bool is_bf16, class... Words>
void ptx_mma(float& a, float& b, float& c, float& d, Words... words) {
    float sums[] = {a, b, c, d};
    const unsigned factors[] = {words...};
    multiply_matrices(sums, factors, factors + 4, is_bf16);
    a = sums[0], b = sums[1], c = sums[2], d = sums[3];
}

}  // namespace standin

#pragma GCC poison asm
