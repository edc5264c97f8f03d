// Applies FORMULA to each element. View 0 is the result, and the others are its inputs, of which
// FETCH declares a pack each.

template <class T, bool IS_PACKED> INLINE Pack<T> fetch(const Params& p, int view, i64 at) {
    if constexpr (IS_PACKED) return load_pack<T>(p.views[view], at);

    const T* first = reinterpret_cast<const T*>(p.views[view]) + at;
    Pack<T> pack;
#pragma unroll
    for (int i = 0; i < PACK; ++i) pack.items[i] = first[i * p.elements.innermost(view)];
    return pack;
}

extern "C" __global__ void __launch_bounds__(256) map(const Params p) {
    if (WRITES_STATE && p.alarm.is_raised()) return;

    // All loads come before any store, so that they are in flight together.
    constexpr int ROUNDS = EACH / PACK;
    const i64 first = (i64(blockIdx.x) * blockDim.x * ROUNDS + threadIdx.x) * PACK;
    Pack<Y> results[ROUNDS] = {};
    i64 places[ROUNDS] = {};
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
        const i64 start = first + round * blockDim.x * PACK;
        if (start >= p.count) break;
        i64 at[VIEWS];
        p.elements.locate(start, at);
        FETCH
#pragma unroll
        for (int i = 0; i < PACK; ++i) {
            FORMULA
            results[round].set(i, result);
        }
        places[round] = at[0];
    }
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
        if (first + round * blockDim.x * PACK >= p.count) break;
        store_pack(p.views[0], places[round], results[round]);
    }
}
