//! SIMD compute kernels and their thread group.
