// PACK neighbouring elements, which move to and from memory up to 16 bytes at a time.

template <class T> struct __align__(sizeof(T) * PACK < 16 ? sizeof(T) * PACK : 16) Pack {
    T items[PACK];

    INLINE Value<T> operator[](int i) const { return decode(items[i]); }
    INLINE void set(int i, Value<T> x) { items[i] = encode<T>(x); }
};

// `at` counts elements, and is a multiple of PACK.
template <class T> INLINE Pack<T> load_pack(const char* from, i64 at) {
    return *reinterpret_cast<const Pack<T>*>(from + at * i64(sizeof(T)));
}

template <class T> INLINE void store_pack(char* into, i64 at, const Pack<T>& pack) {
    *reinterpret_cast<Pack<T>*>(into + at * i64(sizeof(T))) = pack;
}
