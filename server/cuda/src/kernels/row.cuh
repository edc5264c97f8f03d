// A row of a dense matrix, which the threads along a block's first axis share.

typedef Value<T> V;

// The packs that a thread keeps in registers. Each pass reads the rest of a wider row again.
constexpr int KEPT = 4;

struct Row {
    const Params& p;
    const i64 index;
    Pack<T> kept[KEPT] = {};

    INLINE Row(const Params& p) : p(p), index(i64(blockIdx.x) * blockDim.y + threadIdx.y) {
#pragma unroll
        for (int i = 0; i < KEPT; ++i) {
            if (exists() && column(i) < p.rows.width) kept[i] = read(column(i));
        }
    }

    INLINE bool exists() const { return index < p.rows.count; }

    // Where one of this thread's packs begins.
    INLINE i64 column(int pack) const { return (pack * blockDim.x + threadIdx.x) * PACK; }

    INLINE Pack<T> read(i64 at) const { return load_pack<T>(p.rows.x, index * p.rows.width + at); }

    INLINE void write(i64 at, const Pack<T>& y) const {
        store_pack(p.rows.y, index * p.rows.width + at, y);
    }

    // Calls `f(pack, column)` for each of this thread's packs.
    template <class F> INLINE void each(F f) const {
#pragma unroll
        for (int i = 0; i < KEPT; ++i) {
            if (column(i) < p.rows.width) f(kept[i], column(i));
        }
        for (i64 at = column(KEPT); at < p.rows.width; at += blockDim.x * PACK) f(read(at), at);
    }

    template <class Join, class F> INLINE V fold(V total, Join join, F f) const {
        each([&](Pack<T> x, i64) {
#pragma unroll
            for (int i = 0; i < PACK; ++i) total = join(total, f(x[i]));
        });
        return across(total, join);
    }

    // Writes `f(element)` for each element.
    template <class F> INLINE void map(F f) const {
        each([&](Pack<T> x, i64 at) {
#pragma unroll
            for (int i = 0; i < PACK; ++i) x.set(i, f(x[i]));
            write(at, x);
        });
    }
};
