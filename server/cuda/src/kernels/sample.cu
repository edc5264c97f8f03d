// Draws a token from a row of logits, a block for each row, without sorting them. Weights are integers,
// so their sums are exact in any order. Each cut is found a byte at a time.

struct Least {
    INLINE i64 operator()(i64 a, i64 b) const { return lesser(a, b); }
};

struct Logits {
    const f32* row;
    i64 count;
    f32 peak, sharpness;
    // The lowest rank that is kept.
    u32 least;

    // An integer with the order of the floats, and the same for both zeros.
    INLINE u32 rank(i64 token) const {
        const u32 bits = row[token] == 0 ? 0 : __float_as_uint(row[token]);
        return bits >> 31 ? ~bits : bits | 1u << 31;
    }

    INLINE u64 weight(i64 token) const {
        return rank(token) < least ? 0 : u32(op_exp((row[token] - peak) * sharpness) * f32(1 << 30));
    }

    INLINE u64 total() const {
        u64 sum = 0;
        for (i64 token = threadIdx.x; token < count; token += blockDim.x) sum += weight(token);
        return across(sum, Add());
    }

    // The highest rank from which upwards the tokens have `wanted`: in number, or else in weight.
    INLINE u32 cut(bool by_number, u64 wanted) const {
        __shared__ u64 amounts[256];
        u32 found = 0;
        for (int shift = 24; shift >= 0; shift -= 8) {
            if (threadIdx.x < 256) amounts[threadIdx.x] = 0;
            __syncthreads();
            for (i64 token = threadIdx.x; token < count; token += blockDim.x) {
                const u32 digits = (rank(token) ^ found) >> shift;
                if (digits < 256) atomicAdd(&amounts[digits], by_number ? 1ull : weight(token));
            }
            __syncthreads();
            u32 digit = 255;
            while (digit > 0 && amounts[digit] < wanted) wanted -= amounts[digit--];
            found |= digit << shift;
            __syncthreads();
        }
        return found;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) sample(const Params p) {
    __shared__ u64 sums[THREADS];
    const f32* row = reinterpret_cast<const f32*>(p.logits) + blockIdx.x * p.width;
    const f64* settings = reinterpret_cast<const f64*>(p.settings) + blockIdx.x * 4;
    const f32 temperature = f32(settings[0]);
    const f64 top_k = settings[1], top_p = settings[2], chance = settings[3];

    f32 peak = -infinity();
    for (i64 token = threadIdx.x; token < p.width; token += THREADS) {
        peak = greater(peak, is_nan(row[token]) ? infinity() : row[token]);
    }
    peak = across(peak, Most());
    const bool is_finite = peak > -infinity() && peak < infinity();

    if (!is_finite || temperature == 0) {
        i64 first = p.width;
        for (i64 token = threadIdx.x; token < p.width; token += THREADS) {
            if (row[token] == peak) first = lesser(first, token);
        }
        first = across(first, Least());
        if (threadIdx.x == 0) store<i64>(p.y, blockIdx.x, is_finite ? first : -1);
        return;
    }

    Logits logits{row, p.width, peak, clamp<f32>(1 / temperature, 1.2e-38f, 3.4e38f), 0};
    if (top_k >= 1 && top_k < f64(p.width)) logits.least = logits.cut(true, u64(top_k));
    if (top_p < 1) {
        logits.least = logits.cut(false, greater<u64>(u64(ceil(f64(logits.total()) * top_p)), 1));
    }

    // Each thread takes a run of neighbours, and the one whose run holds the mark finds the token.
    const i64 each = (p.width + THREADS - 1) / THREADS, start = threadIdx.x * each;
    const i64 end = lesser(start + each, p.width);
    u64 own = 0, before = 0, total = 0;
    for (i64 token = start; token < end; ++token) own += logits.weight(token);
    sums[threadIdx.x] = own;
    __syncthreads();
    for (u32 thread = 0; thread < THREADS; ++thread) {
        if (thread == threadIdx.x) before = total;
        total += sums[thread];
    }

    const u64 mark = lesser(u64(f64(total) * chance), total - 1);
    for (i64 token = start; token < end && before <= mark && mark - before < own; ++token) {
        const u64 weight = logits.weight(token);
        before += weight;
        own -= weight;
        if (before > mark) store<i64>(p.y, blockIdx.x, token);
    }
}
