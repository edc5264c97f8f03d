// The tensor cores of sm_80 and later, for f16 and bf16. A warp holds a matrix in pieces of 8 by 8,
// of which a lane has the row `lane / 4` at the columns `lane % 4 * 2` and the next, in one word.

INLINE u32 pair_of(f32 first, f32 second) {
    return encode<T>(first).bits | u32(encode<T>(second).bits) << 16;
}

// Loads four pieces from shared memory. Each eight lanes give the rows of one.
INLINE void load_pieces(u32 (&to)[4], const T* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(row)
                 : "memory");
}

INLINE void load_pieces_transposed(u32 (&to)[4], const T* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(row)
                 : "memory");
}

// Adds `a bᵀ` to 16 by 8 sums, the upper piece's two and then the lower's. `a` is 16 by 16, and its
// pieces go down and then across. `b` is 8 by 16.
INLINE void multiply_pieces(f32 (&sums)[4], const u32 (&a)[4], u32 b_left, u32 b_right) {
    if constexpr (same<T, f16>) {
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right));
    } else {
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right));
    }
}
