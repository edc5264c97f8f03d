// One group's keys and values in the pages of one row's conversation.

struct Cache {
    const Params& p;
    f32* const* pages;
    const i64 position, start;

    INLINE Cache(const Params& p, i64 row, i64 group)
        : p(p),
          pages(reinterpret_cast<f32* const*>(p.pages) + load<i64>(p.places, 2 * row)),
          position(load<i64>(p.places, 2 * row + 1)),
          start((p.offset + group * (p.depth + p.width)) * PAGE) {}

    // Its elements lie PAGE apart, so that neighbouring tokens are neighbours in memory.
    INLINE f32* key(i64 token) const { return pages[token / PAGE] + start + token % PAGE; }

    INLINE f32* value(i64 token) const {
        return pages[token / PAGE] + start + p.depth * PAGE + token % PAGE * p.width;
    }
};
