// What the attention kernels share. None writes the scores: each keeps a running softmax, and
// rescales its sums whenever a higher score turns up.

typedef Value<T> V;

// One head of one sequence, and one stretch of the result's last axis.
struct Head {
    const Params& p;
    i64 batch, index, shared_index, first_column;

    // `rest` is the block's number, less what chooses its queries.
    INLINE Head(const Params& p, u32 rest, i64 columns) : p(p) {
        const u32 stretches = (p.width + columns - 1) / columns, heads = p.heads;
        first_column = rest % stretches * columns;
        index = rest / stretches % heads;
        batch = rest / stretches / heads;
        shared_index = u32(index) / u32(p.sharing);
    }

    template <class View> INLINE const char* start(const View& view, i64 head) const {
        return view.data + (batch * view.batch + head * view.head) * sizeof(T);
    }

    INLINE const char* queries() const { return start(p.q, index); }
    INLINE const char* keys() const { return start(p.k, shared_index); }
    INLINE const char* values() const { return start(p.v, shared_index); }
    INLINE const char* mask() const { return start(p.mask, index); }

    // How many keys the queries up to this one see.
    INLINE i64 reach(i64 query) const { return p.causal ? lesser(query + 1, p.keys) : p.keys; }

    INLINE V combine(V product, V bias) const {
        return p.mask_replaces && bias != 0 ? bias : number<T>(p.scale) * product + bias;
    }

    INLINE V score(i64 query, i64 key, V product) const {
        if (query >= p.queries || key >= reach(query)) return -infinity();
        return combine(product, p.mask.data ? load<T>(mask(), query * p.mask.row + key) : 0);
    }

    // Whether a query whose weights have this total gives zeros.
    INLINE bool is_silent(V total) const { return total == 0 && (p.zero_masked_rows || p.keys == 0); }

    // Where a query's result begins.
    INLINE i64 result(i64 query) const {
        return ((batch * p.queries + query) * p.heads + index) * p.width;
    }

    INLINE void finish(i64 query, i64 column, V sum, V total) const {
        if (query >= p.queries || column >= p.width) return;
        store<T>(p.y, result(query) + column, is_silent(total) ? sum : sum / total);
    }
};

// The highest score so far.
struct Peak {
    V score = -infinity();

    INLINE V below(V other) const { return other - (score == -infinity() ? 0 : score); }
    INLINE V weight(V other) const { return op_exp(below(other)); }

    // Gives the factor for all that was summed under the old peak.
    INLINE V rise(V other) {
        const V old = score;
        score = Most()(score, other);
        return weight(old);
    }
};
