// What every kernel starts with. No kernel includes a header, so NVRTC needs no toolkit beside it.
//
// The host puts a kernel's own types and constants after this, then its `Params`, then its parts.

#define INLINE __device__ __forceinline__

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
struct f16 {
    u16 bits;
};
struct bf16 {
    u16 bits;
};

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_real = same<T, f32> || same<T, f64>;
template <class T>
constexpr bool is_signed = same<T, i8> || same<T, i16> || same<T, i32> || same<T, i64>;

template <bool, class A, class B> struct Choice {
    typedef A Type;
};
template <class A, class B> struct Choice<false, A, B> {
    typedef B Type;
};
template <bool first, class A, class B> using Either = typename Choice<first, A, B>::Type;

// The type in which an element is computed with.
template <class T> using Value = Either<same<T, f16> || same<T, bf16>, f32, T>;

INLINE f32 infinity() { return __uint_as_float(0x7f800000u); }
INLINE f32 not_a_number() { return __uint_as_float(0x7fc00000u); }
template <class V> INLINE bool is_nan(V x) { return x != x; }
template <class V> INLINE V lesser(V a, V b) { return b < a ? b : a; }
template <class V> INLINE V greater(V a, V b) { return b > a ? b : a; }

template <class T> INLINE Value<T> decode(T x) {
    if constexpr (same<T, f16>) {
        f32 wide;
        u16 bits = x.bits;
        asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
        return wide;
    } else if constexpr (same<T, bf16>) {
        return __uint_as_float(u32(x.bits) << 16);
    } else {
        return x;
    }
}

template <class T> INLINE T encode(Value<T> x) {
    if constexpr (same<T, f16>) {
        u16 bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
        return f16{bits};
    } else if constexpr (same<T, bf16>) {
        // By hand, since the instruction for it came only with sm_80.
        u32 bits = __float_as_uint(x);
        return bf16{u16(is_nan(x) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
    } else {
        return x;
    }
}

// Rounds to a `T`. A real goes to an integer by way of 64 bits, where it saturates and NaN is 0.
template <class T, class V> INLINE Value<T> cast(V x) {
    if constexpr (is_real<Value<T>>) {
        return decode(encode<T>(Value<T>(x)));
    } else if constexpr (is_real<V> && !same<T, bool>) {
        constexpr V top = 9223372036854775808.0;
        if (same<T, u64> && x >= 0) return T(x >= 2 * top ? ~0ull : u64(x));
        return T(is_nan(x) ? 0 : x >= top ? i64(~0ull >> 1) : x <= -top ? i64(1ull << 63) : i64(x));
    } else {
        return T(x);
    }
}

template <class T> INLINE Value<T> load(const char* from, i64 at) {
    return decode(reinterpret_cast<const T*>(from)[at]);
}

template <class T> INLINE void store(char* into, i64 at, Value<T> x) {
    reinterpret_cast<T*>(into)[at] = encode<T>(x);
}

// A number that the host passes as bits, so that steps that differ only in it share a kernel.
template <class T> INLINE Value<T> number(u64 bits) {
    if constexpr (same<T, f64>) return __longlong_as_double(i64(bits));
    else if constexpr (is_real<Value<T>>) return __uint_as_float(u32(bits));
    else return T(bits);
}

// Divides by a multiplication, since a GPU has no instruction for it.
struct Divisor {
    i64 size;
    u64 magic;
    u64 shift;

    // Leaves the quotient in `n`, and gives the remainder.
    INLINE i64 split(i64& n) const {
        i64 whole = n;
        n = i64((__umul64hi(u64(whole), magic) + u64(whole)) >> shift);
        return whole - n * size;
    }
};

// Finds a row-major position in each of several strided views of one shape.
template <int VIEWS, int RANK> struct Walk {
    Divisor sizes[RANK];
    i64 strides[VIEWS][RANK];

    INLINE void locate(i64 position, i64 (&at)[VIEWS]) const {
#pragma unroll
        for (int view = 0; view < VIEWS; ++view) at[view] = 0;
#pragma unroll
        for (int axis = RANK - 1; axis >= 0; --axis) {
            i64 index = axis == 0 ? position : sizes[axis].split(position);
#pragma unroll
            for (int view = 0; view < VIEWS; ++view) at[view] += index * strides[view][axis];
        }
    }

    INLINE i64 innermost(int view) const { return strides[view][RANK - 1]; }

    INLINE i64 first(i64 position) const {
        i64 at[VIEWS];
        locate(position, at);
        return at[0];
    }
};

// The first fault that a request's values have caused. The host reads it after the last step.
struct Fault {
    u32 step;
    u32 kind;
    i64 index;
    i64 size;
};

enum : u32 { ZERO_DIVISOR, BAD_INDEX, BAD_WRAPPING_INDEX };

struct Alarm {
    Fault* fault;
    u64 step;

    INLINE bool is_raised() const { return fault->step != 0; }

    INLINE void raise(u32 kind, i64 index = 0, i64 size = 0) const {
        if (atomicCAS(&fault->step, 0u, u32(step)) == 0) {
            fault->kind = kind;
            fault->index = index;
            fault->size = size;
        }
    }
};

INLINE i64 thread_position() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
